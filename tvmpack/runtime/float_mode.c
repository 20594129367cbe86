/* Kernels count on the default floating-point mode: rounding to nearest, subnormals, and no traps.
 * A thread may be in another, so that is set aside while it runs one. */

typedef uintptr_t tp_float_mode;

#if defined(__x86_64__)
enum { TP_FLOAT_CONTROLS = 0xffc0, TP_FLOAT_DEFAULT = 0x1f80 };
#define TP_READ_FLOAT_MODE(mode) mode = __builtin_ia32_stmxcsr()
#define TP_WRITE_FLOAT_MODE(mode) __builtin_ia32_ldmxcsr((unsigned)(mode))
#elif defined(__aarch64__)
enum { TP_FLOAT_CONTROLS = 0x07ffffff, TP_FLOAT_DEFAULT = 0 };
#define TP_READ_FLOAT_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define TP_WRITE_FLOAT_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory")
#elif defined(__arm__) && defined(__ARM_FP)
enum { TP_FLOAT_CONTROLS = 0x07ff9f00, TP_FLOAT_DEFAULT = 0 };
#define TP_READ_FLOAT_MODE(mode) __asm__ volatile("vmrs %0, fpscr" : "=r"(mode))
#define TP_WRITE_FLOAT_MODE(mode) __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory")
#elif defined(__riscv_flen)
enum { TP_FLOAT_CONTROLS = 7, TP_FLOAT_DEFAULT = 0 };
#define TP_READ_FLOAT_MODE(mode) __asm__ volatile("frrm %0" : "=r"(mode))
#define TP_WRITE_FLOAT_MODE(mode) __asm__ volatile("fsrm %0" : : "r"(mode) : "memory")
#else
enum { TP_FLOAT_CONTROLS = 0, TP_FLOAT_DEFAULT = 0 };
#define TP_READ_FLOAT_MODE(mode) mode = 0
#define TP_WRITE_FLOAT_MODE(mode) (void)(mode)
#endif

/* Returns the mode to restore. Writing is slow, and seldom needed. */
static inline tp_float_mode tp_use_default_floats(void) {
    tp_float_mode mode, standard = TP_FLOAT_DEFAULT;
    TP_READ_FLOAT_MODE(mode);
    if ((mode & TP_FLOAT_CONTROLS) != standard)
        TP_WRITE_FLOAT_MODE(standard);
    return mode;
}

static inline void tp_restore_floats(tp_float_mode mode) {
    if ((mode & TP_FLOAT_CONTROLS) != TP_FLOAT_DEFAULT)
        TP_WRITE_FLOAT_MODE(mode);
}
