/* Part of backend.c. vendor.h, cublas.h and cudnn.h come from the runtime of tvmpack's bundles, and
 * this gives them the little that they need of it. They open their libraries at run time. */

enum { kDLFloat = 2, kDLBfloat = 4 };
typedef struct {
    int code, bits;
} DLDataType;

typedef struct tp_convolution tp_convolution;
typedef struct tp_queue {
    void *stream, *cublas, *cudnn;
    tp_convolution *convolutions;
} tp_queue;

typedef struct {
    struct {
        tp_queue *queue;
    } model[1];
    char *scratch;
} vendor_run;

typedef struct {
    int node;
    void *const *tensors;
    DLDataType operands, result;
    const int64_t *sizes;
    bool exact;
    size_t scratch_size;
} tp_vendor_call;

static struct {
    int node_count;
    const char *nodes[TP_VENDOR_CALLS];
} tp_gpu = {.node_count = TP_VENDOR_CALLS};
static int tp_cu_version;

static int fill(void *to, unsigned char value, size_t bytes, void *stream) {
    return (int)driver.cuMemsetD8Async((CUdeviceptr)to, value, bytes, stream);
}
TP_OPTIONAL static const struct { __typeof__(fill) *fill; } tp_cu = {fill};

#define tp_run vendor_run
#define tp_cu_check(result, doing) check((CUresult)(result), doing)
#define tp_lock(lock)
#define tp_unlock(lock)
#define tp_begin_trace(run) 0
#define tp_end_trace(run) 0
#define tp_reaches_vendor(run, call) true
#define tp_shared_library_open(file, loaded) dlopen(file, RTLD_NOW | (loaded ? RTLD_NOLOAD : 0))
#define tp_shared_library_find (void (*)(void))dlsym
#include "vendor.h"
#ifdef TP_CUBLAS
#include "cublas.h"
#endif
#ifdef TP_CUDNN
#include "cudnn.h"
#endif
#undef tp_run

static int open_vendors(tp_device *device) {
    if (!(device->vendors = calloc(1, sizeof *device->vendors)))
        return tp_out_of_memory();
    device->vendors->stream = device->stream;
    tp_cu_version = device->version;
#ifdef TP_CUBLAS
    TP_TRY(tp_open_cublas(device->vendors));
#endif
#ifdef TP_CUDNN
    TP_TRY(tp_open_cudnn(device->vendors));
#endif
    return 0;
}

static void close_vendors(tp_device *device) {
    if (!device->vendors)
        return;
#ifdef TP_CUBLAS
    tp_close_cublas(device->vendors);
#endif
#ifdef TP_CUDNN
    tp_close_cudnn(device->vendors);
#endif
    free(device->vendors);
}

static DLDataType float_type(const char *name) {
    return (DLDataType){name[0] == 'b' ? kDLBfloat : kDLFloat, atoi(name + strlen(name) - 2)};
}

static int call_vendor(int (*launch)(vendor_run *, tp_vendor_call), tp_device *device,
                       const tp_call *call, tp_vendor_options options) {
    tp_gpu.nodes[options.number] = call->layer;
    vendor_run run = {{{device->vendors}}, device->arena + TP_COUNTER_BYTES};
    void *tensors[] = {call->tensors[0], call->tensors[1], call->tensors[2]};
    return launch(&run, (tp_vendor_call){options.number, tensors, float_type(options.operands),
                                         float_type(options.result), call->sizes, options.exact,
                                         options.scratch_bytes});
}

#ifdef TP_CUBLAS
int tp_cublas(tp_device *device, const tp_call *call, tp_vendor_options options) {
    return call_vendor(tp_launch_cublas, device, call, options);
}
#endif
#ifdef TP_CUDNN
int tp_cudnn(tp_device *device, const tp_call *call, tp_vendor_options options) {
    return call_vendor(tp_launch_cudnn, device, call, options);
}
#endif
