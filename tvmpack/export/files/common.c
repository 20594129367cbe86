#define _GNU_SOURCE
#include "common.h"

#include <errno.h>
#include <stdarg.h>
#include <time.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "checksum.h"

#define HUGE_PAGE ((size_t)2 << 20)
/* Where the params file has the name of its first tensor, which is a hash of all the others. */
#define FINGERPRINT_OFFSET 32

static _Thread_local char message[8192];

const char *tp_error(void) { return message; }

int tp_fail(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return code;
}

int tp_out_of_memory(void) { return tp_fail(TVMPACK_NO_RESOURCES, "out of memory"); }

int tp_report_fault(int fault, const char *layer) {
    if (fault == TP_MEMORY_FAULT)
        return tp_fail(TVMPACK_NO_RESOURCES, "out of memory in %s", layer);
    const char *what = fault == TP_INDEX_FAULT      ? "an index is out of range"
                       : fault == TP_DIVISION_FAULT ? "an integer is divided by zero"
                                                    : "an assertion fails";
    return tp_fail(TVMPACK_BAD_ARGUMENT, "%s in %s; check the inputs' values", what, layer);
}

double tp_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* What malloc gave is noted just before the aligned address. */
void *tp_alloc_aligned(size_t alignment, size_t bytes) {
    alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : alignment;
    size_t rounded = (bytes + alignment - 1) / alignment * alignment;
    char *whole = bytes <= SIZE_MAX / 2 ? malloc(rounded + alignment + sizeof whole) : NULL;
    if (!whole)
        return NULL;
    char *start = whole + sizeof whole;
    start += -(uintptr_t)start % alignment;
    memcpy(start - sizeof whole, &whole, sizeof whole);
#ifdef MADV_HUGEPAGE
    /* Huge pages save page faults in the first run, and TLB misses in every one. */
    if (alignment == HUGE_PAGE)
        madvise(start, rounded, MADV_HUGEPAGE);
#endif
    return start;
}

void tp_free_aligned(void *memory) {
    if (memory)
        free(((void **)memory)[-1]);
}

int tp_allocate_on_host(int64_t bytes, char **memory) {
    bool possible = bytes < TP_HUGE && (uint64_t)bytes <= SIZE_MAX / 2;
    /* A guarded index reads element 0, even of an empty tensor. */
    *memory = possible ? tp_alloc_aligned(TP_SLOT_ALIGNMENT, (size_t)tp_slot_bytes(bytes)) : NULL;
    return *memory ? 0
                   : tp_fail(TVMPACK_NO_RESOURCES, "out of memory for %" PRId64 " bytes", bytes);
}

int tp_read_params(const char *path, char **bytes) {
    TP_TRY(tp_allocate_on_host(tp_params_bytes + 1, bytes));
    size_t size = (size_t)tp_params_bytes;
    FILE *file = fopen(path, "rb");
    size_t found = file ? fread(*bytes, 1, size + 1, file) : 0;
    int error = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (error)
        return tp_fail(TVMPACK_BAD_PARAMS, "cannot read %s: %s", path, strerror(error));
    if (found != size ||
        memcmp(*bytes + FINGERPRINT_OFFSET, tp_params_fingerprint, strlen(tp_params_fingerprint)))
        return tp_fail(TVMPACK_BAD_PARAMS, "%s is not the params file that was exported with this "
                       "program, which has %" PRId64 " bytes", path, tp_params_bytes);
    if (tp_checksum(*bytes, size) != tp_params_checksum)
        return tp_fail(TVMPACK_BAD_PARAMS, "%s fails its checksum: the params are damaged; copy "
                       "them again", path);
    return 0;
}

int64_t tp_slot_bytes(int64_t bytes) {
    return (tp_min(tp_max(bytes, 1), TP_HUGE) + TP_SLOT_ALIGNMENT - 1) & -TP_SLOT_ALIGNMENT;
}

int64_t tp_slots_bytes(int count, const int64_t *bytes) {
    int64_t total = 0;
    for (int i = 0; i < count; i++)
        total = tp_min(total + tp_slot_bytes(bytes[i]), TP_HUGE);
    return total;
}

void tp_place_slots(tp_memory start, int count, const int64_t *bytes, tp_memory *slots) {
    for (int i = 0; i < count; i++)
        slots[i] = i ? tp_at(slots[i - 1], tp_slot_bytes(bytes[i - 1])) : start;
}

int tp_read_size(tp_device *device, tp_memory integers, int64_t position, int64_t *size) {
    TP_TRY(tp_read(device, size, tp_at(integers, position * (int64_t)sizeof *size), sizeof *size));
    *size = tp_max(tp_min(*size, INT32_MAX), -INT32_MAX);
    return 0;
}

int tp_check_size(const char *name, int64_t size, int64_t low, int64_t high) {
    if (size >= low && size <= high)
        return 0;
    return tp_fail(TVMPACK_BAD_ARGUMENT,
                   "the inputs give %s = %" PRId64 ", outside its range %" PRId64 "..%" PRId64,
                   name, size, low, high);
}

int tp_unsuitable(const char *requirement) {
    return tp_fail(TVMPACK_BAD_ARGUMENT, "the inputs do not suit the model: %s", requirement);
}

void tp_swap(tp_memory *a, tp_memory *b) {
    tp_memory first = *a;
    *a = *b, *b = first;
}

/* Layers come in the same order at every run, so the search starts after the last one. */
int tp_layer_number(tp_layers *layers, const char *name, int32_t *number) {
    int tried = 0;
    while (tried < layers->count && layers->names[(layers->next + tried) % layers->count] != name)
        tried++;
    if (tried < layers->count) {
        *number = (layers->next + tried) % layers->count;
    } else {
        const char **names = realloc(layers->names, (size_t)(layers->count + 1) * sizeof *names);
        if (!names)
            return tp_out_of_memory();
        layers->names = names;
        names[*number = layers->count++] = name;
    }
    layers->next = *number + 1;
    return 0;
}
