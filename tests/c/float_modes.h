/* Part of whole_api.c: in any floating-point mode, calls give the same bits and keep that mode. */
#include <fenv.h>

/* The control register, where C has no function for it. */
#if defined(__x86_64__)
#define FLUSH_SUBNORMALS 0x8040
static unsigned long controls(void) { return __builtin_ia32_stmxcsr() & ~0x3fu; }
static void set_controls(unsigned long value) { __builtin_ia32_ldmxcsr((unsigned)value); }
#elif defined(__aarch64__) || defined(__arm__)
#define FLUSH_SUBNORMALS (1 << 24)
static unsigned long controls(void) {
    unsigned long value;
#ifdef __arm__
    __asm__ volatile("vmrs %0, fpscr" : "=r"(value));
#else
    __asm__ volatile("mrs %0, fpcr" : "=r"(value));
#endif
    return value & 0x07ffff00;
}
static void set_controls(unsigned long value) {
#ifdef __arm__
    __asm__ volatile("vmsr fpscr, %0" : : "r"(value));
#else
    __asm__ volatile("msr fpcr, %0" : : "r"(value));
#endif
}
#else
#define FLUSH_SUBNORMALS 0
static unsigned long controls(void) { return (unsigned long)fegetround(); }
static void set_controls(unsigned long value) { fesetround((int)value); }
#endif

/* The pool starts in this mode too. */
static void run_in_this_mode(float *x, int is_first) {
    static float y[ROWS * 4], expected[2][ROWS * 4];
    unsigned long before = controls();
    int64_t shape[] = {ROWS, 4};
    DLTensor input = floats(x, 2, shape), output = floats(y, 2, shape);
    first_options options = {.size = sizeof options, .threads = 3};
    first_model *model;
    CHECK(!first_open(NULL, &options, &model));
    for (int i = 0; i < 2; i++) {
        CHECK(!first_run(model, i ? "scale" : "scheduled", (DLTensor *[]){&input, &output}, 2));
        if (is_first)
            memcpy(expected[i], y, sizeof y);
        CHECK(!memcmp(expected[i], y, sizeof y) && controls() == before);
    }
    first_close(model);
    CHECK(controls() == before);
}

static void test_float_modes(void) {
    static float x[ROWS * 4];
    /* Results that are rounded, that are subnormal, and that overflow. */
    for (int i = 0; i < ROWS * 4; i++)
        x[i] = i % 3 == 0 ? (float)i / 7 : i % 3 == 1 ? 1e-40f : 3e38f;
    unsigned long standard = controls();
    run_in_this_mode(x, 1);
    int roundings[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    for (int i = 0; i < 3; i++) {
        CHECK(!fesetround(roundings[i]));
        run_in_this_mode(x, 0);
    }
    fesetround(FE_TONEAREST);
    set_controls(standard | FLUSH_SUBNORMALS);
    run_in_this_mode(x, 0);
    set_controls(standard);
#ifdef __GLIBC__
    feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO);
    run_in_this_mode(x, 0);
#endif
}
