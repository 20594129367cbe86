/* The params' checksum: Fletcher's two sums, which see order too and run at the speed of memory.
 * They are taken of the 64-bit words and again of their upper halves, since changes to the top bits
 * of two words can cancel in the first pair. No change to one or two words keeps all four. */

#define TP_CHECKSUM_WORDS 4

static bool tp_checksum_matches(const char *bytes, size_t size, const uint64_t *expected) {
    enum { LANES = 4, BLOCK = 64 };
    uint64_t plain[2][LANES] = {{0}}, running[2][LANES] = {{0}}, sums[TP_CHECKSUM_WORDS] = {0};
    for (size_t at = 0; at < size; at += BLOCK) {
        uint64_t words[BLOCK / 8];
        if (size - at >= BLOCK)
            memcpy(words, bytes + at, BLOCK);
        else
            memcpy(memset(words, 0, BLOCK), bytes + at, size - at);
        __builtin_prefetch((const void *)((uintptr_t)bytes + at + 2048));
        for (int i = 0; i < LANES; i++) {
            uint64_t first = words[i], second = words[LANES + i];
            running[0][i] += plain[0][i] += first;
            running[0][i] += plain[0][i] += second;
            running[1][i] += plain[1][i] += first >> 32;
            running[1][i] += plain[1][i] += second >> 32;
        }
    }
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < LANES; i++) {
            sums[2 * half] += plain[half][i];
            sums[2 * half + 1] += running[half][i] * LANES - plain[half][i] * (uint64_t)i;
        }
    return !memcmp(sums, expected, sizeof sums);
}
