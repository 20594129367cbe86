/* Measure the most that this CPU can compute and read, on some threads at once.
 *
 *   limits THREADS BYTES...
 *
 * Each result is a line: "tvmpack-limit", a type of arithmetic or a count of bytes, and operations
 * or bytes in a second. A type comes once for each instruction that the CPU has for it.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* A busy machine only takes away, so the best of several short windows counts. */
#define WINDOWS 8
#define WINDOW_SECONDS 0.004
#define TURNS 2000
#define MAX_THREADS 1024
#define CHUNK 4096

typedef struct {
    const char *type;
    void (*run)(void);
    double operations; /* in one turn */
} arithmetic;

/* There are enough independent sums to hide an instruction's latency. */
#define LOOP(name, first, each, last, ...) \
    static void name(void) { \
        long turns = TURNS; \
        __asm__ volatile(first "\n1:\n.irp r," SUMS "\n" each "\n.endr\n" AGAIN "\n" last \
                         : "+r"(turns) : : "cc", __VA_ARGS__); \
    }

#if defined(__x86_64__)
#define SUMS "0,1,2,3,4,5,6,7,8,9,10,11"
#define AGAIN "dec %0\njnz 1b"
#define REGISTERS \
    "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"
#define CLEAR ".irp r," SUMS ",12,13,14,15\npxor %%xmm\\r, %%xmm\\r\n.endr"
#define SSE(name, multiply, add) \
    LOOP(name, CLEAR, "movaps %%xmm14, %%xmm13\n" multiply " %%xmm15, %%xmm13\n" add \
         " %%xmm13, %%xmm\\r", "", REGISTERS)
#define AVX(name, each) LOOP(name, "vzeroall", each, "vzeroupper", REGISTERS)
#define FUSED(op, v) op " %%" v "mm14, %%" v "mm15, %%" v "mm\\r"
#define APART(multiply, add, v) \
    multiply " %%" v "mm14, %%" v "mm15, %%" v "mm13\n" add " %%" v "mm13, %%" v "mm\\r, %%" v "mm\\r"
#define OF_BYTES(v) "vpmaddubsw %%" v "mm12, %%" v "mm15, %%" v "mm14\n" APART("vpmaddwd", "vpaddd", v)
SSE(sse, "mulps", "addps")
SSE(sse_words, "pmaddwd", "paddd")
AVX(avx, APART("vmulps", "vaddps", "y"))
AVX(fma256, FUSED("vfmadd231ps", "y"))
AVX(fma512, FUSED("vfmadd231ps", "z"))
AVX(words256, APART("vpmaddwd", "vpaddd", "y"))
AVX(words512, APART("vpmaddwd", "vpaddd", "z"))
AVX(bytes256, OF_BYTES("y"))
AVX(bytes512, OF_BYTES("z"))
AVX(vnni256, FUSED("%{vex%} vpdpbusd", "y"))
AVX(vnni512, FUSED("vpdpbusd", "z"))
/* Twelve sums only just cover this one's latency on Zen 4, and then give an unsteady rate. */
#undef SUMS
#define SUMS "0,1,2,3,4,5,6,7,8,9,10,11,16,17,18,19,20,21,22,23,24,25,26,27"
AVX(bf16, FUSED("vdpbf16ps", "z"))
static const arithmetic loops[] = {
    {"float32", sse, 12 * 8},       {"float32", avx, 12 * 16},      {"float32", fma256, 12 * 16},
    {"float32", fma512, 12 * 32},   {"integer", sse_words, 12 * 16}, {"integer", words256, 12 * 32},
    {"integer", words512, 12 * 64}, {"integer", bytes256, 12 * 64}, {"integer", bytes512, 12 * 128},
    {"integer", vnni256, 12 * 64},  {"integer", vnni512, 12 * 128}, {"bfloat16", bf16, 24 * 64},
};
#elif defined(__aarch64__)
#define SUMS "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
#define AGAIN "subs %0, %0, #1\nb.ne 1b"
#define NEON(name, each) \
    LOOP(name, ".irp r," SUMS ",0\nmovi v\\r\\().16b, #0\n.endr", each, "", "v0", "v16", "v17", \
         "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", \
         "v31")
NEON(fmla, "fmla v\\r\\().4s, v0.4s, v0.4s")
NEON(mla, "mla v\\r\\().8h, v0.8h, v0.8h")
/* By their codes, since an assembler takes only the names that its CPU has. */
NEON(sdot, ".inst 0x4e809400 + \\r")
NEON(smmla, ".inst 0x4e80a400 + \\r")
NEON(bfdot, ".inst 0x6e40fc00 + \\r")
NEON(bfmmla, ".inst 0x6e40ec00 + \\r")
static const arithmetic loops[] = {
    {"float32", fmla, 16 * 8},   {"integer", mla, 16 * 16},    {"integer", sdot, 16 * 32},
    {"integer", smmla, 16 * 64}, {"bfloat16", bfdot, 16 * 16}, {"bfloat16", bfmmla, 16 * 32},
};
#elif defined(__arm__)
#define SUMS "8,9,10,11,12,13,14,15"
#define AGAIN "subs %0, %0, #1\nbne 1b"
/* The program is built for a CPU with 16 of these registers, and keeps nothing in the others. */
#define NEON(name, each) \
    LOOP(name, ".fpu neon\n.irp r," SUMS ",0\nvmov.i32 q\\r, #0\n.endr", each, "", "d0", "d1")
NEON(vmla, "vmla.f32 q\\r, q0, q0")
NEON(vmla_words, "vmla.i16 q\\r, q0, q0")
static const arithmetic loops[] = {{"float32", vmla, 8 * 8}, {"integer", vmla_words, 8 * 16}};
#else
#define SUMS "0,1,2,3,4,5,6,7"
#define AGAIN "addi %0, %0, -1\nbnez %0, 1b"
LOOP(fmadd, ".irp r," SUMS ",8\nfmv.w.x ft\\r, zero\n.endr", "fmadd.s ft\\r, ft8, ft8, ft\\r", "",
     "ft0", "ft1", "ft2", "ft3", "ft4", "ft5", "ft6", "ft7", "ft8")
/* vsetvli for eight floats in groups of two registers, vmv.v.i, and vfmacc.vv into each group. */
LOOP(vfmacc, "li t0, 8\n.4byte 0x0d12f057\n.irp r," SUMS ",8\n.4byte 0x5e003057 + (\\r << 8)\n.endr",
     ".4byte 0xb3081057 + (\\r << 8)", "", "t0")
static const arithmetic loops[] = {{"float32", fmadd, 8 * 2}, {"float32", vfmacc, 8 * 16}};
#endif

#define READER(name, width, ...) \
    __VA_ARGS__ static void name(const char *from) { \
        typedef uint64_t vector __attribute__((vector_size(width))); \
        const volatile vector *at = (const volatile vector *)from; \
        for (size_t i = 0; i < CHUNK / width; i += 4) { \
            vector a = at[i], b = at[i + 1], c = at[i + 2], d = at[i + 3]; \
            (void)a, (void)b, (void)c, (void)d; \
        } \
    }
READER(read16, 16, )
#if defined(__x86_64__)
READER(read32, 32, __attribute__((target("avx"))))
READER(read64, 64, __attribute__((target("avx512f"))))
#endif

typedef struct {
    pthread_t thread;
    const char *memory;
    double done, ended;
} worker;

static int threads;
static atomic_int waiting;
static const arithmetic *loop; /* NULL while reading */
static void (*reader)(const char *) = read16;
static size_t share;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double read_share(const char *memory) {
    size_t done = 0;
    for (; done < 1 << 20; done += share)
        for (size_t at = 0; at < share; at += CHUNK)
            reader(memory + at);
    return (double)done;
}

static _Atomic double started;

static void *work(void *argument) {
    worker *self = argument;
    if (!loop)
        read_share(self->memory); /* into this core's caches */
    if (atomic_fetch_sub(&waiting, 1) == 1)
        started = now();
    while (started == 0)
        ;
    self->done = 0;
    do
        self->done += loop ? (loop->run(), loop->operations * TURNS) : read_share(self->memory);
    while ((self->ended = now()) < started + WINDOW_SECONDS);
    return NULL;
}

static void fail(const char *problem) {
    fprintf(stderr, "%s\n", problem);
    exit(1);
}

static double best_rate(const char *memory) {
    static worker workers[MAX_THREADS];
    double best = 0;
    for (int window = 0; window < WINDOWS; window++) {
        waiting = threads;
        started = 0;
        for (int i = 0; i < threads; i++) {
            workers[i].memory = memory ? memory + (size_t)i * share : NULL;
            if (pthread_create(&workers[i].thread, NULL, work, &workers[i]))
                fail("cannot start a thread");
        }
        double done = 0, ended = 0;
        for (int i = 0; i < threads; i++) {
            pthread_join(workers[i].thread, NULL);
            done += workers[i].done;
            ended = workers[i].ended > ended ? workers[i].ended : ended;
        }
        best = done / (ended - started) > best ? done / (ended - started) : best;
    }
    return best;
}

static sigjmp_buf refused;

static void on_illegal_instruction(int number) {
    (void)number;
    siglongjmp(refused, 1);
}

/* Trying an instruction asks both the CPU and the system, in one way on every architecture. */
static int can_run(void (*code)(void)) {
    if (sigsetjmp(refused, 1))
        return 0;
    code();
    return 1;
}

static void measure_bandwidth(const char *size) {
    share = (strtoull(size, NULL, 10) / (size_t)threads + CHUNK - 1) / CHUNK * CHUNK;
    void *memory;
    if (!share || posix_memalign(&memory, CHUNK, share * (size_t)threads))
        return;
    memset(memory, 1, share * (size_t)threads);
    printf("tvmpack-limit %s %.0f\n", size, best_rate(memory));
    free(memory);
}

int main(int count, char **arguments) {
    if (count < 2 || (threads = atoi(arguments[1])) < 1 || threads > MAX_THREADS)
        fail("usage: limits THREADS BYTES...");
    struct sigaction action = {.sa_handler = on_illegal_instruction};
    sigaction(SIGILL, &action, NULL);
    for (loop = loops; loop < loops + sizeof loops / sizeof *loops; loop++)
        if (can_run(loop->run))
            printf("tvmpack-limit %s %.0f\n", loop->type, best_rate(NULL));
    loop = NULL;
#if defined(__x86_64__)
    reader = can_run(fma512) ? read64 : can_run(avx) ? read32 : read16;
#endif
    for (int i = 2; i < count; i++)
        measure_bandwidth(arguments[i]);
    return 0;
}
