#include <stddef.h>
#include <stdint.h>

#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#elif __has_include("dlpack.h")
#include "dlpack.h"
#endif
#endif

/* DLPack's tensor, for programs that do not have dlpack.h on their include path. */
#ifndef DLPACK_DLPACK_H_
#define DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLOpenCL = 4 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;
typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;
typedef struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for row-major */
    uint64_t byte_offset;
} DLTensor;
typedef struct DLManagedTensor {
    DLTensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensor *self);
} DLManagedTensor;
#endif

/* The types that all bundles' headers share. */
#ifndef TVMPACK_TYPES_1
#define TVMPACK_TYPES_1
enum {
    TVMPACK_OK = 0,
    TVMPACK_BAD_ARGUMENT = 1, /* a name, count, type, shape or index that does not fit */
    TVMPACK_BAD_PARAMS = 2,   /* missing, damaged, or from another build */
    TVMPACK_BAD_DEVICE = 3,   /* this machine cannot run the code */
    TVMPACK_NO_RESOURCES = 4, /* memory, threads or file descriptors ran out */
    TVMPACK_OFFLOAD_FAILED = 5 /* a vendor's function gave a status that is not success */
};

typedef struct {
    const char *name;
    DLDataType dtype;
    int32_t ndim;
    const int64_t *shape;     /* -1 where the inputs' shapes decide it, -2 where their data does */
    const char *const *sizes; /* each axis as text, such as "batch" or "224" */
} tvmpack_tensor_info;

typedef struct {
    const char *name;
    const char *function; /* differs from the name for a variant */
    int32_t input_count;
    int32_t output_count;
    const tvmpack_tensor_info *tensors; /* inputs, then outputs */
} tvmpack_signature;

/* Called after each kernel, with its position among the entry's calls. */
typedef void (*tvmpack_trace)(void *user, int32_t call, double seconds);
#endif

#ifndef TVMPACK_TYPES_2
#define TVMPACK_TYPES_2
/* One of the model's tensors, as the run has just computed it. */
typedef struct {
    int32_t index;     /* among the entry's "layers" in the manifest */
    const char *name;  /* the model's */
    const char *build; /* as those "layers" have it */
    DLTensor tensor;   /* a row-major copy on the host, valid until the callback returns */
} tvmpack_layer;

/* Returns 0, or 1 if it changed the copy and the run is to go on with those values. */
typedef int (*tvmpack_watch)(void *user, const tvmpack_layer *layer);
#endif
