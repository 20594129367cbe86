/* The cache of compiled OpenCL programs. No binary but the one that was stored may reach a driver. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>

#include "first.h"
#define FUZZ_CHECKED_FORMAT
#include "fuzz.h"

/* Just the parts of the runtime that the cache needs. */
#pragma clang diagnostic ignored "-Wunused"
#pragma clang diagnostic ignored "-Wundefined-internal"
#define TP_API(suffix) first_##suffix
enum { TP_MAX_TENSORS = 1, TP_MAX_AXES = 1, TP_MAX_SYMBOLS = 1, TP_MAX_SLOTS = 1 };
#define TP_GPU 1
#define TP_OPENCL 1
#include "runtime.h"
#include TP_SYSTEM_SOURCE

#include "locals.c"

#include "error.c"

#include "opencl/driver.c"
typedef struct {
    void *id, *context;
    tp_text identity;
    char build_options[96];
} tp_device;
static const tp_gpu_info tp_gpu = {.prelude = "a prelude"};
#include "opencl/cache.c"

static const char binary[] = "what a driver made of the source, which it alone can read";
static tp_device device = {.identity = {.text = "a device"}, .build_options = "-w"};

static int about_program(void *program, unsigned what, size_t room, void *answer, size_t *size) {
    EXPECT(program == binary && room >= sizeof(void *));
    if (what == TP_CL_PROGRAM_DEVICES)
        *size = sizeof(void *);
    else if (what == TP_CL_BINARY_SIZES)
        *(size_t *)answer = sizeof binary;
    else
        memcpy(*(char **)answer, binary, sizeof binary);
    return 0;
}

static void *from_binary(void *, unsigned, void *const *, const size_t *size,
                         const unsigned char **bytes, int *, int *) {
    EXPECT(*size == sizeof binary && !memcmp(*bytes, binary, sizeof binary));
    return (void *)binary;
}

static int build(void *, unsigned, void *const *, const char *, void *, void *) { return 0; }

static tp_cache_slot slot;

int LLVMFuzzerInitialize(int *, char ***) {
    tp_cl.about_program = about_program, tp_cl.from_binary = from_binary, tp_cl.build = build;
    slot = tp_find_slot(".", &device, "a source");
    tp_store_cached(&device, slot, (void *)binary);
    EXPECT(!rename(slot.path, getenv("FUZZ_ORIGINAL")));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    /* The fuzzer learns a changed binary's hash from our comparison. That is forgery, not damage. */
    size_t start = sizeof(tp_cached) + slot.key_size, place = offsetof(tp_cached, binary_hash);
    uint64_t hash = size > start ? tp_hash((const char *)bytes + start, size - start) : 0;
    if (hash && hash != tp_hash(binary, sizeof binary) && !memcmp(bytes + place, &hash, sizeof hash))
        return 0;
    tp_cache_slot found = {(char *)as_file(bytes, size), slot.key, slot.key_size};
    EXPECT(!tp_load_cached(&device, found) == !is_original(bytes, size));
    return 0;
}
