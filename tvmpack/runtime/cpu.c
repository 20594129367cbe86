/* What this machine offers: CPU features, and how many threads the process may use. */

/* A bit of `tp_feature_words`. The names are LLVM's; compiler/levels.py reads them from here. */
typedef struct {
    char name[20];
    uint8_t word, bit;
} tp_feature;

#if defined(__x86_64__)
#include <cpuid.h>

enum { TP_1C, TP_7B, TP_7C, TP_7D, TP_71A, TP_EXTENDED_C, TP_WORDS };
static const tp_feature tp_x86_64_features[] = {
    {"sse3", TP_1C, 0}, {"ssse3", TP_1C, 9}, {"sse4.1", TP_1C, 19}, {"sse4.2", TP_1C, 20},
    {"popcnt", TP_1C, 23}, {"avx", TP_1C, 28}, {"avx2", TP_7B, 5}, {"fma", TP_1C, 12},
    {"f16c", TP_1C, 29}, {"movbe", TP_1C, 22}, {"bmi", TP_7B, 3}, {"bmi2", TP_7B, 8},
    {"lzcnt", TP_EXTENDED_C, 5}, {"sse4a", TP_EXTENDED_C, 6}, {"xop", TP_EXTENDED_C, 11},
    {"fma4", TP_EXTENDED_C, 16}, {"tbm", TP_EXTENDED_C, 21}, {"gfni", TP_7C, 8},
    {"avx512f", TP_7B, 16}, {"avx512dq", TP_7B, 17}, {"avx512ifma", TP_7B, 21},
    {"avx512cd", TP_7B, 28}, {"avx512bw", TP_7B, 30}, {"avx512vl", TP_7B, 31},
    {"avx512vbmi", TP_7C, 1}, {"avx512vbmi2", TP_7C, 6}, {"avx512vnni", TP_7C, 11},
    {"avx512bitalg", TP_7C, 12}, {"avx512vpopcntdq", TP_7C, 14}, {"avx512fp16", TP_7D, 23},
    {"avxvnni", TP_71A, 4}, {"avx512bf16", TP_71A, 5}, {"avxifma", TP_71A, 23}, {"", 0, 0},
};
#define TP_FEATURES tp_x86_64_features

static void tp_feature_words(uint64_t *words) {
    unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
    __get_cpuid(1, &a, &b, &c, &d);
    words[TP_1C] = c;
    if (c >> 27 & 1)
        __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
        words[TP_7B] = b, words[TP_7C] = c, words[TP_7D] = d;
        if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d))
            words[TP_71A] = a;
    }
    if (__get_cpuid(0x80000001, &a, &b, &c, &d))
        words[TP_EXTENDED_C] = c;
    /* Wide registers count only if the operating system saves them. */
    if ((saved & 0x06) != 0x06)
        words[TP_1C] &= ~(1u << 28);
    if ((saved & 0xe6) != 0xe6 && !tp_enables_avx512_on_use())
        words[TP_7B] &= ~(1u << 16);
}
#else
enum { TP_HWCAP, TP_HWCAP2, TP_HWPROBE, TP_VECTOR_BITS, TP_WORDS };
#if defined(__aarch64__)
static const tp_feature tp_aarch64_features[] = {
    {"neon", TP_HWCAP, 1}, {"fullfp16", TP_HWCAP, 10}, {"rdm", TP_HWCAP, 12},
    {"complxnum", TP_HWCAP, 14}, {"sha3", TP_HWCAP, 17}, {"dotprod", TP_HWCAP, 20},
    {"sve", TP_HWCAP, 22}, {"sve2", TP_HWCAP2, 1}, {"fptoint", TP_HWCAP2, 8},
    {"i8mm", TP_HWCAP2, 13}, {"bf16", TP_HWCAP2, 14}, {"", 0, 0},
};
#define TP_FEATURES tp_aarch64_features
#elif defined(__arm__)
static const tp_feature tp_arm_features[] = {
    {"neon", TP_HWCAP, 12}, {"vfp4", TP_HWCAP, 16}, {"hwdiv-arm", TP_HWCAP, 17}, {"", 0, 0},
};
#define TP_FEATURES tp_arm_features
#else
static const tp_feature tp_riscv64_features[] = {
    {"v", TP_HWCAP, 21}, {"zvl256b", TP_VECTOR_BITS, 8}, {"zvl512b", TP_VECTOR_BITS, 9},
    {"zvl1024b", TP_VECTOR_BITS, 10}, {"zba", TP_HWPROBE, 3}, {"zbb", TP_HWPROBE, 4},
    {"zbs", TP_HWPROBE, 5}, {"", 0, 0},
};
#define TP_FEATURES tp_riscv64_features
#endif

static void tp_feature_words(uint64_t *words) {
    tp_capabilities(words);
#ifdef __riscv
    if (words[TP_HWCAP] >> 21 & 1) {
        uint64_t bytes;
        __asm__ volatile("csrr %0, 0xc22" : "=r"(bytes)); /* vlenb */
        words[TP_VECTOR_BITS] = bytes * 16 - 1;           /* bit n: at least 2^n bits */
    }
#endif
}
#endif

static bool tp_lists(const char *names, const char *name) {
    size_t length = strlen(name);
    for (const char *at = names; (at = strstr(at, name)); at += length)
        if ((at == names || at[-1] == ' ') && (at[length] == ' ' || !at[length]))
            return true;
    return false;
}

/* The first level of code that this CPU can run. */
static int tp_choose_level(int32_t *level) {
    uint64_t words[TP_WORDS] = {0};
    tp_feature_words(words);
    tp_text missing = {.length = 0};
    for (*level = 0; *level < tp_library.level_count; ++*level) {
        missing.length = 0;
        for (const tp_feature *f = TP_FEATURES; f->name[0]; f++)
            if (!(words[f->word] >> f->bit & 1) && tp_lists(tp_library.levels[*level], f->name))
                tp_append(&missing, "%s%s", missing.length ? ", " : "", f->name);
        if (!missing.length)
            return 0;
    }
    return tp_fail(TVMPACK_BAD_DEVICE,
                   "this CPU lacks %s, which the library needs; build it for this CPU with -mcpu",
                   missing.text);
}

static int32_t tp_default_threads(void) {
    const char *chosen = getenv("TVMPACK_NUM_THREADS");
    if (chosen && atoi(chosen) > 0)
        return (int32_t)tp_min(atoi(chosen), TP_MAX_THREADS);
    return (int32_t)tp_max(tp_min(tp_allowed_cores(), TP_MAX_THREADS), 1);
}
