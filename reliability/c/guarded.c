/* It follows a library's own source. A kernel gets a copy of each tensor, and its scratch memory,
 * in pages of their own between pages that it may not touch. It cannot write its inputs.
 *
 * GUARD_PARTS says into how many parts the work is cut. If it is even, each copy starts its first
 * page; otherwise it ends its last. The scratch memory starts as that many times 255, as bytes. */
#include <setjmp.h>

typedef struct {
    char *pages, *start;
    size_t size, bytes;
} guarded;

/* Wide, so that a row too many is caught as well. */
#define GUARD_BYTES ((size_t)1 << 20)

static guarded guard(size_t bytes, bool at_start) {
    size_t page = (size_t)getpagesize(), inner = (bytes + page - 1) / page * page;
    guarded made = {.size = inner + 2 * GUARD_BYTES, .bytes = bytes};
    made.pages = mmap(NULL, made.size, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    mprotect(made.pages + GUARD_BYTES, inner, PROT_READ | PROT_WRITE);
    made.start = made.pages + GUARD_BYTES + (at_start ? 0 : inner - bytes);
    return made;
}

static sigjmp_buf escape;
static char *volatile touched;

static void on_touch(TP_OPTIONAL int number, siginfo_t *about, TP_OPTIONAL void *context) {
    touched = about->si_addr;
    siglongjmp(escape, 1);
}

static int report_touch(const char *node, const guarded *all, int count) {
    for (int i = 0; i <= count; i++)
        if (touched >= all[i].pages && touched < all[i].pages + all[i].size)
            return tp_fail(TVMPACK_BAD_DEVICE, "%s touches byte %td of the %zu of its %s %d", node,
                           touched - all[i].start, all[i].bytes, i < count ? "tensor" : "scratch", i);
    return tp_fail(TVMPACK_BAD_DEVICE, "%s touches %p", node, (void *)touched);
}

static int guarded_launch(tp_run *run, const char *node, tp_kernel kernel, void *const *tensors,
                          const int64_t *sizes, TP_OPTIONAL int64_t work, int count, int outputs,
                          const int64_t *bytes) {
    int parts = atoi(getenv("GUARD_PARTS"));
    guarded all[count + 1];
    void *copies[count + 1];
    all[count] = guard((size_t)tp_aligned(bytes[count]), parts % 2 == 0);
    for (int i = 0; i < count; i++) {
        all[i] = guard((size_t)tp_max(bytes[i], 0), parts % 2 == 0);
        copies[i] = all[i].bytes ? memcpy(all[i].start, tensors[i], all[i].bytes) : all[i].start;
        if (i < count - outputs)
            mprotect(all[i].pages + GUARD_BYTES, all[i].size - 2 * GUARD_BYTES, PROT_READ);
    }
    struct sigaction action = {.sa_sigaction = on_touch, .sa_flags = SA_SIGINFO}, before;
    sigaction(SIGSEGV, &action, &before);
    int32_t fault = 0;
    volatile int status = 0;
    if (sigsetjmp(escape, 1))
        status = report_touch(node, all, count);
    /* Backwards, since no part may count on another's having run. */
    for (int part = parts - 1; !status && part >= 0; part--) {
        memset(all[count].start, parts * 255, all[count].bytes);
        kernel(copies, sizes, all[count].start, &fault, part, parts);
    }
    sigaction(SIGSEGV, &before, NULL);
    for (int i = 0; i <= count; i++) {
        if (i >= count - outputs && i < count && all[i].bytes)
            memcpy(tensors[i], all[i].start, all[i].bytes);
        munmap(all[i].pages, all[i].size);
    }
    if (!status && fault)
        status = tp_fail(TVMPACK_BAD_ARGUMENT, "%s: %s in %s", run->entry, tp_fault_text(fault), node);
    return status;
}
