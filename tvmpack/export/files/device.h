/* What runs a model: the CPU's threads, or a GPU. backend.h has what is special to each.
 *
 * A function that returns int gives 0, or one of the codes below, and `tp_error` then says why.
 * A device is for one thread at a time. */
#ifndef TP_DEVICE_H
#define TP_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "config.h"

enum {
    TVMPACK_BAD_ARGUMENT = 1,
    TVMPACK_BAD_PARAMS,
    TVMPACK_BAD_DEVICE,
    TVMPACK_NO_RESOURCES,
    TVMPACK_OFFLOAD_FAILED,
};
/* What a kernel may find wrong while it runs. */
enum { TP_INDEX_FAULT = 1, TP_DIVISION_FAULT, TP_MEMORY_FAULT, TP_ASSERTION_FAULT };

#define TP_OPTIONAL __attribute__((unused))
#define TP_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define TP_TRY(call)             \
    do {                         \
        int tp_status_ = (call); \
        if (tp_status_)          \
            return tp_status_;   \
    } while (0)

typedef struct tp_device tp_device;
typedef struct tp_call tp_call;
#include "backend.h"

/* The arguments of a kernel. */
struct tp_call {
    const char *layer;        /* for messages */
    const tp_memory *tensors; /* inputs, then outputs */
    const int64_t *sizes;
    int tensor_count, size_count;
};
#define TP_TENSORS(...) \
    .tensors = (tp_memory[]){__VA_ARGS__}, .tensor_count = TP_COUNT(((tp_memory[]){__VA_ARGS__}))
#define TP_SIZES(...) \
    .sizes = (int64_t[]){__VA_ARGS__}, .size_count = TP_COUNT(((int64_t[]){__VA_ARGS__}))

typedef struct {
    const char *name, *dtype, *shape;
    int item_bytes, rank;
} tp_tensor_info;

/* A size that each run chooses. That axis of that input is `scale * size + shift`. */
typedef struct {
    const char *name;
    int64_t low, high;
    int input, axis;
    int64_t scale, shift;
} tp_size_info;

typedef struct {
    const char *name, *function;
    int64_t looseness; /* among a function's variants that fit, the lowest is taken */
    int input_count, output_count;
    const tp_tensor_info *tensors;
    int size_count;
    const tp_size_info *sizes;
    /* Writes all axes of all tensors in a row. Returns NULL, or why the sizes do not suit. */
    const char *(*shapes)(const int64_t *sizes, int64_t *axes);
    /* Unless NULL, outputs' shapes depend on the data, and `shapes` gives their limits. A run puts
     * what it finds after the other sizes, and this then writes the real axes. */
    void (*found_shapes)(const int64_t *sizes, int64_t *axes);
    int (*run)(tp_device *device, const tp_memory *tensors, int64_t *sizes);
    bool may_replay; /* whether a CUDA graph may stand for `run` */
} tp_entry;

/* model.c defines these. */
extern const tp_entry tp_entries[];
extern const int tp_entry_count;
extern const char tp_params_fingerprint[];
extern const uint64_t tp_params_checksum;
extern const int64_t tp_params_bytes;

typedef struct {
    int threads;        /* of a CPU; 0 for all its cores */
    const char *device; /* which GPU; NULL for the best */
} tp_options;

/* After a failure `*device` must still be closed. */
int tp_open(const char *params_path, const tp_options *options, tp_device **device);
void tp_close(tp_device *device);
const char *tp_error(void);

int tp_allocate(tp_device *device, int64_t bytes, tp_memory *memory);
void tp_release(tp_device *device, tp_memory memory);
/* `from` must stay as it is until the next `tp_read`. */
int tp_write(tp_device *device, tp_memory to, const void *from, int64_t bytes);
/* It waits for the runs before it, and reports their faults. */
int tp_read(tp_device *device, void *to, tp_memory from, int64_t bytes);

/* `tensors` are the inputs and then the outputs: dense, row-major and apart from each other. On a
 * GPU it only enqueues the work. */
int tp_run(tp_device *device, const tp_entry *entry, const tp_memory *tensors, int64_t *sizes);

/* The rest is for the entries' own code. */

/* The whole params file. */
tp_memory tp_params(const tp_device *device);
/* Room for a run's intermediate tensors, and for the scratch memory of its kernels. */
int tp_reserve(tp_device *device, int64_t scratch_bytes, int count, const int64_t *bytes,
               tp_memory *slots);
int tp_fail(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Sizes stop growing here, so that an absurd one is refused and never wraps around. */
#define TP_HUGE ((int64_t)1 << 52)

static inline int64_t tp_mul(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) || product > TP_HUGE ? TP_HUGE : product;
}
static inline int64_t tp_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tp_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t tp_floordiv(int64_t a, int64_t b) { return b < 1 ? a : a / b - (a % b < 0); }

#endif
