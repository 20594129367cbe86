/* The runtime's inside. A library is one translation unit: its generated source defines the
 * TP_ macros below, includes this file and then `tp_library`'s definition, and ends with
 * runtime.c. Everything is static, so libraries never clash.
 *
 *   TP_API(name)    the exported name of an API function
 *   TP_MAX_TENSORS, TP_MAX_AXES, TP_MAX_SYMBOLS, TP_MAX_SLOTS    the most that any entry has
 *   TP_FOREIGN      1 if some kernel uses TVM's own calling convention
 *   TP_ROUTINES     1 if some kernel is one of routines/
 *   TP_GPU          1 if the kernels are for a GPU
 *   TP_OFFLOADS     how many offloads it calls; the source then defines `tp_offloads`
 *   TP_STATIC       defined for a static library, which has no file of its own and no adapters
 *   TP_APART        defined where runtime.c is a unit of its own, which libraries can then share
 */
#ifndef TP_RUNTIME_H
#define TP_RUNTIME_H

#include <stdbool.h>
#include <stdint.h>

#define TP_OPTIONAL __attribute__((unused))
/* For what the generated source and the runtime use of each other. */
#ifdef TP_APART
#define TP_SHARED __attribute__((visibility("hidden")))
#define TP_DECLARED extern TP_SHARED
#else
#define TP_SHARED TP_OPTIONAL static
#define TP_DECLARED static
#endif
#define TP_ALIGNMENT 64
#define TP_MAX_THREADS 1024
#define TP_TRY(call)                 \
    do {                             \
        int tp_status_ = (call);     \
        if (tp_status_)              \
            return tp_status_;       \
    } while (0)

#include "system/system.h"
#ifdef TP_STATIC
/* The program that links the library decides what it exports. */
#undef TP_EXPORT
#define TP_EXPORT
#endif

typedef TP_API(model) tp_model;
typedef TP_API(options) tp_options;

enum tp_fault { TP_INDEX_FAULT = 1, TP_DIVISION_FAULT = 2 };

static const char *tp_fault_text(int fault) {
    return fault == TP_INDEX_FAULT ? "an index is out of range" : "an integer is divided by zero";
}

/* Does one of `parts` shares of a kernel's work, and sets `*status` on a fault. */
typedef void (*tp_kernel)(void *const *tensors, const int64_t *sizes, void *scratch,
                          int32_t *status, int64_t part, int64_t parts);

/* A run-time dimension. The given axis of the given input is `scale * value + shift`. */
typedef struct {
    const char *name;
    int64_t low, high;
    int32_t input, axis;
    int64_t scale, shift;
} tp_symbol;

/* Where a run has the result of one of its layers. */
typedef struct {
    int32_t index;
    void *data;
    bool on_host;
    const char *build;
} tp_shown;

/* One call of an entry. */
typedef struct tp_run {
    tp_model *model;
    const char *entry;
    int32_t calls_done;
    int32_t level; /* which compilation of the kernels this CPU runs */
    const char *weights;
    char *arena, *scratch; /* on a GPU */
    void *io[TP_MAX_TENSORS];
    char *slots[TP_MAX_SLOTS];
    int64_t d[TP_MAX_SYMBOLS]; /* the inputs' symbols, then the sizes that the run finds */
    /* The entry's function that knows its layers' shapes, if its regions show some of them. */
    int (*show)(struct tp_run *run, tp_shown shown);
    int32_t next_layer;
} tp_run;

typedef struct {
    tvmpack_signature signature;
    int32_t looseness; /* among variants that fit, the lowest is the most specific */
    int32_t symbol_count;
    const tp_symbol *symbols;
    int32_t slot_count;
    /* Writes every axis of every tensor, and returns the requirement that is broken, if any. */
    const char *(*shapes)(const int64_t *d, int64_t *axes);
    /* Writes the slots' sizes, and returns the scratch that a thread needs; all in bytes. */
    int64_t (*plan)(const int64_t *d, int64_t *slots);
    int (*run)(tp_run *run);
    /* If outputs' sizes depend on the data, `shapes` gives their bounds, and after a run this
     * writes the outputs' real axes. */
    void (*found_shapes)(const int64_t *d, int64_t *axes);
    const char *runs_every_time; /* why a CUDA graph may not stand for its code, if so */
} tp_entry;

typedef struct {
    const char *params_file;
    const char *fingerprint; /* the name of the params' first tensor */
    uint64_t params_size;
    const uint64_t *checksum;
    int32_t entry_count;
    const tp_entry *entries;
    int32_t level_count;
    const char *const *levels; /* each one's CPU features, separated by spaces */
} tp_library_info;

/* One node of a graph JSON, as the classic executor calls it. */
typedef struct {
    const char *name;
    int32_t count;
    const int64_t *bytes;
    int64_t scratch;
    int (*run)(tp_run *run);
} tp_node;

/* An argument in the calling convention of tvm_ffi. */
typedef struct {
    int32_t type, padding;
    union {
        void *pointer;
        int64_t integer;
    } value;
} tp_ffi_any;
enum { TP_DLTENSOR_POINTER = 7 };

TP_DECLARED const tp_library_info tp_library;

/* Sizes stop growing here, so that an absurd one is refused and never wraps around. */
#define TP_HUGE ((int64_t)1 << 52)

TP_OPTIONAL static int64_t tp_mul(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) || product > TP_HUGE ? TP_HUGE : product;
}
TP_OPTIONAL static int64_t tp_min(int64_t a, int64_t b) { return a < b ? a : b; }
TP_OPTIONAL static int64_t tp_max(int64_t a, int64_t b) { return a > b ? a : b; }
TP_OPTIONAL static int64_t tp_floordiv(int64_t a, int64_t b) {
    return b < 1 ? a : a / b - (a % b < 0);
}

/* For entries with branches, loops, or sizes that depend on the data. */
#define TP_FROM_DATA (-2) /* in a signature's shape */
TP_SHARED int tp_unsuitable(const tp_run *run, const char *requirement);
TP_SHARED int tp_set_size(tp_run *run, int32_t index, int64_t value, int64_t low,
                          int64_t high, const char *name);
/* Values past 32 bits become the nearest that fits. */
TP_SHARED int tp_read_size(tp_run *run, const void *tensor, int64_t position,
                           int64_t *value);
TP_OPTIONAL static void tp_swap_slots(tp_run *run, int32_t a, int32_t b) {
    char *first = run->slots[a];
    run->slots[a] = run->slots[b], run->slots[b] = first;
}

TP_SHARED bool tp_is_watched(const tp_run *run);
TP_SHARED int tp_show(tp_run *run, const tp_shown *shown, const char *name,
                      DLDataType type, int32_t ndim, int64_t *shape, int64_t *strides);
#define TP_WATCH(show, index, data) \
    TP_TRY(tp_is_watched(run) ? show(run, (tp_shown){index, data, !TP_GPU, NULL}) : 0)

#if TP_OFFLOADS
#include "offload.h"
typedef struct {
    int32_t offload, tensor_count;
    tp_offload_function *function;
    void *const *tensors;
    const int64_t *sizes;
} tp_region;
#endif

#if TP_GPU
#include "gpu/gpu.h"
#else
#define TP_MAX_DEVICES 1
TP_SHARED int tp_launch(tp_run *run, const char *node, tp_kernel kernel,
                        void *const *tensors, const int64_t *sizes, int64_t work);
#if TP_OFFLOADS
#include "direct.h"
#endif
#endif
TP_SHARED int tp_call(tp_model *model, const char *name, DLTensor *const *tensors, int32_t count);
#ifndef TP_STATIC
TP_SHARED int tp_ffi_call(const char *name, const void *args, int32_t count);
#endif
#if !defined(TP_STATIC) && !TP_GPU
TP_SHARED int tp_classic_call(const tp_node *node, const void *args, const int *codes,
                              int count);
#endif
#if TP_ROUTINES
#include "routines/routines.h"
#endif
#if TP_FOREIGN
typedef int (*tp_packed)(void *handle, void *args, int32_t count, void *result);
TP_SHARED int tp_launch_foreign(tp_run *run, const char *node, tp_packed kernel, DLTensor *tensors,
                                int32_t count);
#endif

#endif
