#include "common.h"
#include "driver.h"
#include "kernels/table.h"

typedef struct {
    bool is_tried;
    CUmodule module;     /* held by the first function that is loaded from it */
    CUfunction function; /* NULL if it has no code for this GPU */
    bool starts_early;   /* it may be launched while the kernel before it still runs */
    int shared_limit;
} loaded_function;

/* The latest run, and once that is repeated, its CUDA graph. */
typedef struct {
    const tp_entry *entry;
    tp_memory tensors[TP_MAX_TENSORS];
    int64_t sizes[TP_MAX_SIZES];
    bool is_captured;
    CUgraphExec graph;
} replay;

struct tp_device {
    CUdevice handle;
    CUcontext context;
    CUstream stream;
    int processors, most_shared, version;
    loaded_function *functions;
    tp_memory params;
    tp_memory arena; /* the counters, the scratch memory, and then the slots */
    int64_t arena_bytes;
    volatile int32_t *fault; /* in the host's memory, where kernels write it */
    CUdeviceptr fault_on_device;
    tp_layers layers;
    replay latest;
    tp_offloads *offloads;
    struct tp_queue *vendors;
};

#ifdef TP_VENDOR_CALLS
#include "vendors.h"
#endif

static int choose_gpu(tp_device *device, const char *which) {
    char *end = NULL;
    long number = which ? strtol(which, &end, 10) : 0;
    if ((which && (*end || end == which)) || number < 0 || number > INT32_MAX ||
        driver.cuDeviceGet(&device->handle, (int)number))
        return tp_fail(TVMPACK_BAD_DEVICE, "there is no GPU %s; see nvidia-smi",
                       which ? which : "0");
    CU(cuDriverGetVersion, &device->version);
    CU(cuDeviceGetAttribute, &device->processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
       device->handle);
    CU(cuDeviceGetAttribute, &device->most_shared,
       CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device->handle);
    CU(cuDevicePrimaryCtxRetain, &device->context, device->handle);
    CU(cuCtxPushCurrent, device->context);
    return 0;
}

static int finish(tp_device *device) {
    return check(driver.cuStreamSynchronize(device->stream), "cuStreamSynchronize");
}

static int clear(tp_device *device, tp_memory memory, int64_t bytes) {
    CU(cuMemsetD8Async, (CUdeviceptr)memory, 0, (size_t)bytes, device->stream);
    return 0;
}

#include "gpu_memory.h"

/* The GPU's context stays current on this thread until `tp_close`. */
int tp_open(const char *params_path, const tp_options *options, tp_device **out) {
    tp_device *device = *out = calloc(1, sizeof *device);
    if (!device ||
        !(device->functions = calloc((size_t)tp_function_count, sizeof(loaded_function))))
        return tp_out_of_memory();
    TP_TRY(open_driver());
    TP_TRY(choose_gpu(device, options ? options->device : NULL));
    CU(cuStreamCreate, &device->stream, CU_STREAM_NON_BLOCKING);
    void *fault = NULL;
    CU(cuMemHostAlloc, &fault, sizeof *device->fault, CU_MEMHOSTALLOC_DEVICEMAP);
    *(device->fault = fault) = 0;
    CU(cuMemHostGetDevicePointer, &device->fault_on_device, fault, 0);
    TP_TRY(load_params(device, params_path));
#ifdef TP_VENDOR_CALLS
    TP_TRY(open_vendors(device));
#endif
    return tp_open_offloads(&device->offloads, device->stream);
}

static void forget_graph(tp_device *device) {
    if (device->latest.graph)
        driver.cuGraphExecDestroy(device->latest.graph);
    device->latest = (replay){.entry = NULL};
}

void tp_close(tp_device *device) {
    if (!device)
        return;
    if (device->stream)
        driver.cuStreamSynchronize(device->stream);
    forget_graph(device);
    tp_close_offloads(device->offloads);
#ifdef TP_VENDOR_CALLS
    close_vendors(device);
#endif
    tp_release(device, device->params);
    tp_release(device, device->arena);
    for (int i = 0; device->functions && i < tp_function_count; i++)
        if (device->functions[i].module)
            driver.cuModuleUnload(device->functions[i].module);
    if (device->fault)
        driver.cuMemFreeHost((void *)device->fault);
    if (device->stream)
        driver.cuStreamDestroy(device->stream);
    if (device->context) {
        driver.cuCtxPopCurrent(&device->context);
        driver.cuDevicePrimaryCtxRelease(device->handle);
    }
    free(device->layers.names);
    free(device->functions);
    free(device);
}

int tp_allocate(TP_OPTIONAL tp_device *device, int64_t bytes, tp_memory *memory) {
    CUdeviceptr address = 0;
    CUresult result = driver.cuMemAlloc(&address, (size_t)tp_slot_bytes(bytes));
    *memory = result ? NULL : (tp_memory)address;
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return tp_fail(TVMPACK_NO_RESOURCES, "the GPU has no memory left for %" PRId64 " bytes",
                       bytes);
    return check(result, "cuMemAlloc");
}

void tp_release(tp_device *device, tp_memory memory) {
    if (!memory)
        return;
    forget_graph(device); /* which may hold its address */
    driver.cuMemFree((CUdeviceptr)memory);
}

int tp_write(tp_device *device, tp_memory to, const void *from, int64_t bytes) {
    if (bytes)
        CU(cuMemcpyHtoDAsync, (CUdeviceptr)to, from, (size_t)bytes, device->stream);
    return 0;
}

int tp_read(tp_device *device, void *to, tp_memory from, int64_t bytes) {
    if (bytes)
        CU(cuMemcpyDtoHAsync, to, (CUdeviceptr)from, (size_t)bytes, device->stream);
    TP_TRY(finish(device));
    int32_t fault = *device->fault;
    *device->fault = 0;
    return fault ? tp_report_fault(fault % 4, device->layers.names[fault / 4]) : 0;
}

/* If it fails, the entry goes on running without a graph. */
static void capture(tp_device *device, replay *run) {
    CUgraph graph = NULL;
    run->is_captured = true;
    if (driver.cuStreamBeginCapture(device->stream, CU_STREAM_CAPTURE_MODE_RELAXED))
        return;
    int status = run->entry->run(device, run->tensors, run->sizes);
    if (driver.cuStreamEndCapture(device->stream, &graph))
        return;
    if (status || driver.cuGraphInstantiateWithFlags(&run->graph, graph, 0))
        run->graph = NULL;
    driver.cuGraphDestroy(graph);
}

int tp_run(tp_device *device, const tp_entry *entry, const tp_memory *tensors, int64_t *sizes) {
    replay *latest = &device->latest;
    size_t tensor_bytes = (size_t)(entry->input_count + entry->output_count) * sizeof *tensors;
    size_t size_bytes = (size_t)entry->size_count * sizeof *sizes;
    bool is_repeated = entry == latest->entry && !memcmp(tensors, latest->tensors, tensor_bytes) &&
                       !(size_bytes && memcmp(sizes, latest->sizes, size_bytes));
    if (is_repeated && !latest->is_captured)
        capture(device, latest);
    if (is_repeated && latest->graph)
        return check(driver.cuGraphLaunch(latest->graph, device->stream), "cuGraphLaunch");
    TP_TRY(entry->run(device, tensors, sizes));
    if (entry->may_replay && !is_repeated) {
        forget_graph(device);
        latest->entry = entry;
        memcpy(latest->tensors, tensors, tensor_bytes);
        if (size_bytes)
            memcpy(latest->sizes, sizes, size_bytes);
    }
    return 0;
}

static int load(tp_device *device, int number) {
    loaded_function *own = &device->functions[number];
    if (own->is_tried)
        return 0;
    CUmodule module = NULL;
    for (int i = 0; i < tp_function_count && !module; i++)
        if (tp_functions[i].image == tp_functions[number].image)
            module = device->functions[i].module;
    CUresult result = CUDA_SUCCESS;
    if (!module && !(result = driver.cuModuleLoadData(&module, tp_functions[number].image)))
        own->module = module;
    CUfunction function = NULL;
    if (!result)
        result = driver.cuModuleGetFunction(&function, module, tp_functions[number].name);
    if ((own->is_tried = result == CUDA_ERROR_NO_BINARY_FOR_GPU))
        return 0;
    TP_TRY(check(result, tp_functions[number].name));
    own->function = function;
    int architecture = 0;
    CU(cuFuncGetAttribute, &architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, own->function);
    /* Only code for sm_90 or later waits for the kernel before it by itself. */
    own->starts_early = HAS_HOPPER && architecture >= 90 && device->version >= 12030;
    own->shared_limit = 48 << 10;
    own->is_tried = true;
    return 0;
}

/* One that fails to load "can" be launched, which then reports why. */
bool tp_can_launch(tp_device *device, int function, TP_OPTIONAL tp_grid grid) {
    return load(device, function) || device->functions[function].function;
}

/* A kernel that starts early finds only some multiprocessors free, and would crowd all its blocks
 * onto those. A small grid of products therefore asks for shared memory that it does not use. */
static int spreading_shared_bytes(const tp_device *device, tp_grid grid) {
    int64_t each = (grid.blocks * grid.divisions + device->processors - 1) / device->processors;
    bool spreads = grid.shared_bytes > 8192 && each <= 8;
    return (int)tp_max(grid.shared_bytes,
                       spreads ? (device->most_shared + 1024) / (each + 1) + 128 : 0);
}

static int start(tp_device *device, int number, tp_grid grid, void **arguments) {
    TP_TRY(load(device, number));
    loaded_function *own = &device->functions[number];
    if (!own->function)
        return tp_fail(TVMPACK_BAD_DEVICE, "%s has no code for this GPU; build with its "
                       "architecture, as in make CUDA_ARCHS=86", tp_functions[number].name);
    int shared = own->starts_early ? spreading_shared_bytes(device, grid) : grid.shared_bytes;
    if (shared > own->shared_limit) {
        CU(cuFuncSetAttribute, own->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           shared);
        own->shared_limit = shared;
    }
    unsigned x = (unsigned)grid.blocks, y = (unsigned)grid.divisions,
             threads = (unsigned)grid.threads;
#if HAS_HOPPER
    if (own->starts_early) {
        CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                   .value.programmaticStreamSerializationAllowed = 1};
        CUlaunchConfig config = {x, y, 1, threads, 1, 1, (unsigned)shared,
                                 device->stream, &early, 1};
        return check(driver.cuLaunchKernelEx(&config, own->function, arguments, NULL),
                     tp_functions[number].name);
    }
#endif
    return check(driver.cuLaunchKernel(own->function, x, y, 1, threads, 1, 1, (unsigned)shared,
                                       device->stream, arguments, NULL),
                 tp_functions[number].name);
}

#ifdef TP_VIEWS
/* Moves the matrices that must be padded to the scratch memory, and describes both to the GPU. */
static int map_views(tp_device *device, const tp_call *call, const tp_view *views,
                     CUtensorMap *maps) {
    struct {
        char *to;
        int64_t length, rows, batches, row_step, batch_step;
    } paddings[2] = {{0}}; /* as in strided.cuh */
    char *sources[2], *next = device->arena + TP_COUNTER_BYTES;
    int64_t most = 0;
    for (int i = 0; i < 2; i++) {
        const tp_view *view = &views[i];
        int item = view->item_bytes;
        char *matrix = sources[i] = call->tensors[view->tensor] + view->start * item;
        cuuint64_t shape[] = {view->shape[0], view->shape[1], view->shape[2]};
        cuuint64_t strides[] = {view->strides[0] * item, view->strides[1] * item};
        if (view->padded_bytes) {
            paddings[i] = (__typeof__(paddings[i])){next, shape[0] * item, shape[1], shape[2],
                                                    strides[0], strides[1]};
            strides[0] = (shape[0] * item + 15) / 16 * 16, strides[1] = strides[0] * shape[1];
            matrix = next, next += view->padded_bytes;
            most = tp_max(most, view->padded_bytes);
        }
        CU(cuTensorMapEncodeTiled, &maps[i],
           item == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, matrix,
           shape, strides, ((cuuint32_t[]){view->box[0], view->box[1], 1}),
           ((cuuint32_t[]){1, 1, 1}), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    }
    tp_grid grid = {.blocks = tp_min((most + 4095) / 4096, 1024), .divisions = 2, .threads = 256};
    return most ? start(device, tp_pad_rows, grid, (void *[]){&sources[0], &sources[1], paddings})
                : 0;
}
#endif

int tp_launch(tp_device *device, const tp_call *call, int function, tp_grid grid) {
    if (grid.blocks > INT32_MAX)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the sizes are too large for %s", call->layer);
    if (grid.blocks <= 0)
        return 0;
    struct {
        char *counters, *partial;
    } scratch = {device->arena, device->arena + TP_COUNTER_BYTES};
    struct {
        CUdeviceptr status;
        int32_t layer;
    } faults = {device->fault_on_device, 0};
    TP_TRY(tp_layer_number(&device->layers, call->layer, &faults.layer));

    void *arguments[call->tensor_count + call->size_count + 4], **next = arguments;
    int32_t sizes[call->size_count + 1];
    for (int i = 0; i < call->tensor_count; i++)
        *next++ = (void *)&call->tensors[i];
    for (int i = 0; i < call->size_count; i++)
        sizes[i] = (int32_t)call->sizes[i], *next++ = &sizes[i];
    *next++ = &scratch, *next++ = &faults;
#ifdef TP_VIEWS
    _Alignas(128) CUtensorMap maps[2];
    if (grid.views) {
        TP_TRY(map_views(device, call, grid.views, maps));
        *next++ = &maps[0], *next++ = &maps[1];
        /* Each block stays for many tiles. */
        grid.blocks = tp_min(grid.blocks, device->processors);
    }
#endif
    return start(device, function, grid, arguments);
}

#ifdef TP_OFFLOADS
tp_offloads *tp_device_offloads(tp_device *device) { return device->offloads; }
#endif
