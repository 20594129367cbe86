/* system.h on macOS. */
#include <sys/sysctl.h>

#define TP_CHANGE_TIME st_ctimespec
#define TP_READ_AHEAD 0
#define TP_IS_PRIVILEGED issetugid()
#include "posix.c"

/* Handlers cannot be taken back, so the library holds itself open. */
static int tp_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    Dl_info library;
    if (dladdr(&tp_library, &library) && library.dli_fname)
        tp_shared_library_open(library.dli_fname, true);
    return pthread_atfork(before, in_parent, in_child);
}

static void tp_prefer_huge_pages(TP_OPTIONAL void *pages, TP_OPTIONAL size_t size) {}

/* 0 for a name that this release does not know. */
static int tp_sysctl(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

static void tp_capabilities(uint64_t *words) {
    /* All of Apple's cores have these, and macOS 11 has no names for some: NEON, FP16, RDM, FCMA,
     * SHA-3 and dot products; FRINTTS. */
    words[0] = 1 << 1 | 1 << 10 | 1 << 12 | 1 << 14 | 1 << 17 | 1 << 20;
    words[1] = 1 << 8;
    words[1] |= tp_sysctl("hw.optional.arm.FEAT_I8MM") ? 1 << 13 : 0;
    words[1] |= tp_sysctl("hw.optional.arm.FEAT_BF16") ? 1 << 14 : 0;
}

static bool tp_enables_avx512_on_use(void) { return tp_sysctl("hw.optional.avx512f"); }

static int64_t tp_allowed_cores(void) { return tp_sysctl("hw.logicalcpu"); }
