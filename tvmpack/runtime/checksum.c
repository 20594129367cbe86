/* The params' checksum is XXH64, with a seed of 0. It runs at about the speed of memory. So do
 * Fletcher's sums, but in those a few changed bits can cancel. */

#define TP_PRIME1 UINT64_C(0x9E3779B185EBCA87)
#define TP_PRIME2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define TP_PRIME3 UINT64_C(0x165667B19E3779F9)
#define TP_PRIME4 UINT64_C(0x85EBCA77C2B2AE63)
#define TP_PRIME5 UINT64_C(0x27D4EB2F165667C5)

static inline uint64_t tp_rotated(uint64_t word, int bits) {
    return word << bits | word >> (64 - bits);
}

static inline uint64_t tp_word_at(const char *bytes, size_t size) {
    uint64_t word = 0;
    memcpy(&word, bytes, size);
    return word;
}

static inline uint64_t tp_stirred(uint64_t lane, uint64_t word) {
    lane = tp_rotated(lane + word * TP_PRIME2, 31) * TP_PRIME1;
#if defined(__x86_64__)
    __asm__("" : "+r"(lane)); /* four lanes in one vector would be slower */
#endif
    return lane;
}

/* Of the whole stripes of 32 bytes, of which there is at least one. */
static uint64_t tp_stripes_hash(const char *bytes, size_t size) {
    uint64_t a = TP_PRIME1 + TP_PRIME2, b = TP_PRIME2, c = 0, d = 0 - TP_PRIME1;
    for (; size >= 32; bytes += 32, size -= 32) {
        __builtin_prefetch((const void *)((uintptr_t)bytes + 2048));
        a = tp_stirred(a, tp_word_at(bytes, 8));
        b = tp_stirred(b, tp_word_at(bytes + 8, 8));
        c = tp_stirred(c, tp_word_at(bytes + 16, 8));
        d = tp_stirred(d, tp_word_at(bytes + 24, 8));
    }
    uint64_t hash = tp_rotated(a, 1) + tp_rotated(b, 7) + tp_rotated(c, 12) + tp_rotated(d, 18);
    const uint64_t lanes[] = {a, b, c, d};
    for (int i = 0; i < 4; i++)
        hash = (hash ^ tp_stirred(0, lanes[i])) * TP_PRIME1 + TP_PRIME4;
    return hash;
}

static uint64_t tp_checksum(const char *bytes, size_t size) {
    uint64_t hash = (size >= 32 ? tp_stripes_hash(bytes, size) : TP_PRIME5) + size;
    size_t at = size - size % 32;
    for (; size - at >= 8; at += 8) {
        hash ^= tp_stirred(0, tp_word_at(bytes + at, 8));
        hash = tp_rotated(hash, 27) * TP_PRIME1 + TP_PRIME4;
    }
    for (; size - at >= 4; at += 4)
        hash = tp_rotated(hash ^ tp_word_at(bytes + at, 4) * TP_PRIME1, 23) * TP_PRIME2 + TP_PRIME3;
    for (; at < size; at++)
        hash = tp_rotated(hash ^ tp_word_at(bytes + at, 1) * TP_PRIME5, 11) * TP_PRIME1;
    hash = (hash ^ hash >> 33) * TP_PRIME2;
    hash = (hash ^ hash >> 29) * TP_PRIME3;
    return hash ^ hash >> 32;
}
