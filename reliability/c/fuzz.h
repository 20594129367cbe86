/* What libFuzzer's targets share. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sanitizer/common_interface_defs.h>

/* The sanitizer's channel stays open where libFuzzer closes the standard error. */
#define EXPECT(condition) \
    ((condition) ? (void)0 : (__sanitizer_report_error_summary("not true: " #condition), abort()))

typedef struct {
    const uint8_t *bytes;
    size_t size;
} content;

/* Past the end, all are 0. */
static inline uint8_t take_byte(content *from) {
    return from->size ? from->size--, *from->bytes++ : 0;
}

/* That of the file which FUZZ_ORIGINAL names: the only one that a checked format may accept. */
static inline content original(void) {
    static uint8_t bytes[1 << 16];
    static size_t size;
    if (!size) {
        FILE *file = fopen(getenv("FUZZ_ORIGINAL"), "rb");
        EXPECT(file && (size = fread(bytes, 1, sizeof bytes, file)) < sizeof bytes);
        fclose(file);
    }
    return (content){bytes, size};
}

static inline int is_original(const uint8_t *bytes, size_t size) {
    return size == original().size && !memcmp(bytes, original().bytes, size);
}

/* The path of a file in memory that holds these bytes, until the next call. */
static inline const char *as_file(const uint8_t *bytes, size_t size) {
    static int file;
    static char path[32];
    if (!file)
        snprintf(path, sizeof path, "/proc/self/fd/%d", file = memfd_create("input", 0));
    EXPECT(!ftruncate(file, (off_t)size) && pwrite(file, bytes, size, 0) == (ssize_t)size);
    return path;
}

#ifdef FUZZ_CHECKED_FORMAT
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);

/* A third of the time, damage to a few words that keeps the length, of kinds that sums may miss. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed) {
    if (rand_r(&seed) % 3 || original().size > room)
        return LLVMFuzzerMutate(bytes, size, room);
    memcpy(bytes, original().bytes, size = original().size);
    uint8_t *first = bytes + rand_r(&seed) % (size / 8) * 8;
    uint8_t *second = bytes + rand_r(&seed) % (size / 8) * 8;
    uint64_t a, b, bit = (uint64_t)1 << rand_r(&seed) % 64;
    memcpy(&a, first, 8), memcpy(&b, second, 8);
    if (first < second && second + (second - first) < bytes + size / 8 * 8 && rand_r(&seed) % 2) {
        uint8_t *third = second + (second - first);
        uint64_t c;
        memcpy(&c, third, 8);
        a += bit, b -= 2 * bit, c += bit;
        memcpy(first, &a, 8), memcpy(second, &b, 8), memcpy(third, &c, 8);
        return size;
    }
    uint64_t changes[][2] = {{a ^ bit, b ^ bit}, {a + bit, b - bit}, {b, a}, {0, 0}, {~a, ~b}};
    uint64_t *changed = changes[rand_r(&seed) % 5];
    memcpy(first, &changed[0], 8), memcpy(second, &changed[1], 8);
    return size;
}
#endif
