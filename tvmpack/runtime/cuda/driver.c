/* NVIDIA's driver, which is opened when the first handle is. Its types are declared here, so that
 * building needs none of its headers. All its objects are `void *`. */

enum {
    TP_CU_OUT_OF_MEMORY = 2, TP_CU_NOT_STARTED = 3, TP_CU_STUB_LIBRARY = 34, TP_CU_NO_DEVICE = 100,
    TP_CU_NEWER_PTX = 222,
};
enum { TP_CU_MOST_SHARED = 97, TP_CU_MAX_DYNAMIC_SHARED = 8 };
enum { TP_CU_PROCESSORS = 16, TP_CU_MAJOR = 75, TP_CU_MINOR = 76 };
enum { TP_CU_RELAXED_CAPTURE = 2, TP_CU_NON_BLOCKING = 1, TP_CU_NO_TIMING = 2, TP_CU_MAPPED = 2 };
enum { TP_CU_MAY_START_EARLY = 6 };
enum { TP_CU_16_BITS = 1, TP_CU_32_BITS = 2, TP_CU_SWIZZLE_128 = 3, TP_CU_FETCH_128 = 2 };

typedef struct {
    _Alignas(128) uint64_t opaque[16];
} tp_cu_map;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    void *attributes;
    unsigned attribute_count;
} tp_cu_launch;

typedef struct {
    int64_t kind;
    int32_t value[16];
} tp_cu_attribute;

typedef struct {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
} tp_cu_kernel_node;

/* The field, its symbol, the driver that first had it if that is after 11.4, and its parameters. */
#define TP_CU_FUNCTIONS(X)                                                                      \
    X(version, cuDriverGetVersion, 0, int *)                                                    \
    X(init, cuInit, 0, unsigned)                                                                \
    X(explain, cuGetErrorString, 0, int, const char **)                                         \
    X(device_count, cuDeviceGetCount, 0, int *)                                                 \
    X(device, cuDeviceGet, 0, int *, int)                                                       \
    X(device_name, cuDeviceGetName, 0, char *, int, int)                                        \
    X(device_attribute, cuDeviceGetAttribute, 0, int *, int, int)                               \
    X(retain_context, cuDevicePrimaryCtxRetain, 0, void **, int)                                \
    X(release_context, cuDevicePrimaryCtxRelease_v2, 0, int)                                    \
    X(current_context, cuCtxGetCurrent, 0, void **)                                             \
    X(push_context, cuCtxPushCurrent_v2, 0, void *)                                             \
    X(pop_context, cuCtxPopCurrent_v2, 0, void **)                                              \
    X(load_module, cuModuleLoadData, 0, void **, const void *)                                  \
    X(unload_module, cuModuleUnload, 0, void *)                                                 \
    X(find_function, cuModuleGetFunction, 0, void **, void *, const char *)                     \
    X(set_attribute, cuFuncSetAttribute, 0, void *, int, int)                                   \
    X(allocate, cuMemAlloc_v2, 0, char **, size_t)                                              \
    X(release, cuMemFree_v2, 0, char *)                                                         \
    X(allocate_later, cuMemAllocAsync, 0, char **, size_t, void *)                              \
    X(release_later, cuMemFreeAsync, 0, char *, void *)                                         \
    X(allocate_host, cuMemHostAlloc, 0, void **, size_t, unsigned)                              \
    X(host_on_device, cuMemHostGetDevicePointer_v2, 0, char **, void *, unsigned)               \
    X(release_host, cuMemFreeHost, 0, void *)                                                   \
    X(upload, cuMemcpyHtoDAsync_v2, 0, char *, const void *, size_t, void *)                    \
    X(download, cuMemcpyDtoHAsync_v2, 0, void *, const char *, size_t, void *)                  \
    X(fill, cuMemsetD8Async, 0, char *, unsigned char, size_t, void *)                          \
    X(make_stream, cuStreamCreate, 0, void **, unsigned)                                        \
    X(drop_stream, cuStreamDestroy_v2, 0, void *)                                               \
    X(await_stream, cuStreamSynchronize, 0, void *)                                             \
    X(follow_event, cuStreamWaitEvent, 0, void *, void *, unsigned)                             \
    X(make_event, cuEventCreate, 0, void **, unsigned)                                          \
    X(drop_event, cuEventDestroy_v2, 0, void *)                                                 \
    X(record_event, cuEventRecord, 0, void *, void *)                                           \
    X(await_event, cuEventSynchronize, 0, void *)                                               \
    X(elapsed, cuEventElapsedTime, 0, float *, void *, void *)                                  \
    X(launch, cuLaunchKernel, 0, void *, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, unsigned, void *, void **, void **)                                             \
    X(launch_with, cuLaunchKernelEx, 12000, const tp_cu_launch *, void *, void **, void **)     \
    X(encode_map, cuTensorMapEncodeTiled, 12000, tp_cu_map *, int, uint32_t, void *,            \
      const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *, int, int, int, int) \
    X(is_capturing, cuStreamIsCapturing, 0, void *, int *)                                      \
    X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, 0, int *)                           \
    X(begin_capture, cuStreamBeginCapture_v2, 0, void *, int)                                   \
    X(end_capture, cuStreamEndCapture, 0, void *, void **)                                      \
    X(capture_info, cuStreamGetCaptureInfo_v2, 0, void *, int *, uint64_t *, void **, void ***, \
      size_t *)                                                                                 \
    X(capture_edges, cuStreamGetCaptureInfo_v3, 12030, void *, int *, uint64_t *, void **,      \
      void ***, void **, size_t *)                                                              \
    X(instantiate, cuGraphInstantiateWithFlags, 0, void **, void *, unsigned long long)         \
    X(update_node, cuGraphExecKernelNodeSetParams, 0, void *, void *, const tp_cu_kernel_node *) \
    X(launch_graph, cuGraphLaunch, 0, void *, void *)                                           \
    X(drop_replay, cuGraphExecDestroy, 0, void *)                                               \
    X(drop_graph, cuGraphDestroy, 0, void *)

static struct {
#define TP_FIELD(field, symbol, since, ...) int (*field)(__VA_ARGS__);
    TP_CU_FUNCTIONS(TP_FIELD)
#undef TP_FIELD
} tp_cu;
/* As 13000 for CUDA 13.0; 0 until the driver is open. */
static int tp_cu_version;

static int tp_cu_check(int result, const char *doing) {
    if (!result)
        return 0;
    const char *reason = NULL;
    if (result == TP_CU_OUT_OF_MEMORY)
        return tp_fail(TVMPACK_NO_RESOURCES, "the GPU has no memory left while %s", doing);
    if (tp_cu.explain(result, &reason) || !reason)
        reason = "unknown";
    return tp_fail(TVMPACK_BAD_DEVICE, "CUDA failed while %s: %s (error %d)", doing, reason, result);
}
#define TP_CU(call, doing) TP_TRY(tp_cu_check(tp_cu.call, doing))

/* While any thread captures, allocating and freeing would spoil its graph, unless we say that they
 * are no part of it. Returns the mode to set again afterwards. */
static int tp_set_capture_mode(int mode) {
    tp_cu.swap_capture_mode(&mode);
    return mode;
}

static int tp_driver_too_old(int version, int needed) {
    return tp_fail(TVMPACK_BAD_DEVICE,
                   "the NVIDIA driver is too old: it is for CUDA %d.%d, and the library needs "
                   "%d.%d; update it, or build with an older CUDA toolkit",
                   version / 1000, version % 1000 / 10, needed / 1000, needed % 1000 / 10);
}

/* The driver stays loaded, since it has threads and handlers of its own. */
static int tp_open_driver(void) {
    if (tp_cu_version)
        return 0;
    void *driver = tp_shared_library_open("libcuda.so.1", false);
    tp_cu.version = driver ? (int (*)(int *))tp_shared_library_find(driver, "cuDriverGetVersion") : 0;
    int version = 0, needed = (int)tp_max(tp_gpu.toolkit / 1000 * 1000, 11040);
    if (!tp_cu.version || tp_cu.version(&version))
        return tp_fail(TVMPACK_BAD_DEVICE, "no NVIDIA driver is found (libcuda.so.1); install it, "
                                           "or in a container pass the GPU through");
    if (version < needed)
        return tp_driver_too_old(version, needed);
#define TP_FIND(field, symbol, since, ...)                                          \
    tp_cu.field = (int (*)(__VA_ARGS__))tp_shared_library_find(driver, #symbol);    \
    if (!tp_cu.field && version >= since)                                           \
        return tp_fail(TVMPACK_BAD_DEVICE, "the NVIDIA driver has no %s", #symbol);
    TP_CU_FUNCTIONS(TP_FIND)
#undef TP_FIND
    int result = tp_cu.init(0);
    if (result == TP_CU_NO_DEVICE || result == TP_CU_STUB_LIBRARY)
        return tp_fail(TVMPACK_BAD_DEVICE, "the NVIDIA driver finds no GPU; check nvidia-smi and "
                                           "CUDA_VISIBLE_DEVICES");
    if (result == TP_CU_NOT_STARTED)
        return tp_fail(TVMPACK_BAD_DEVICE, "the NVIDIA driver cannot start, as is the case after a "
                                           "fork from a process that has used it; try \"spawn\"");
    TP_TRY(tp_cu_check(result, "starting"));
    tp_cu_version = version;
    return 0;
}
