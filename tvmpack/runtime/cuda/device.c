/* What the handles on one GPU share: its primary context, the kernels and the weights. */

typedef struct {
    int users;
    int index, handle, processors, most_shared;
    void *context;
    void **modules, **functions;
    char *weights;
    bool starts_early; /* whether a kernel may be launched while the one before it still runs */
} tp_device;

static tp_device tp_devices[TP_MAX_DEVICES];

/* Make the device current. `*entered` says whether `tp_leave` has something to undo. */
static int tp_enter(const tp_device *device, bool *entered) {
    void *current = NULL;
    *entered = false;
    TP_CU(current_context(&current), "choosing the GPU");
    if (current != device->context)
        TP_CU(push_context(device->context), "choosing the GPU");
    *entered = current != device->context;
    return 0;
}

static void tp_leave(bool entered) {
    void *context;
    if (entered)
        tp_cu.pop_context(&context);
}

static int tp_choose_image(const tp_device *device, const tp_device_image **chosen) {
    int major = 0, minor = 0;
    TP_CU(device_attribute(&major, TP_CU_MAJOR, device->handle), "asking about the GPU");
    TP_CU(device_attribute(&minor, TP_CU_MINOR, device->handle), "asking about the GPU");
    tp_text built = {.length = 0};
    for (int32_t i = 0; i < tp_gpu.image_count; i++) {
        const tp_device_image *image = *chosen = &tp_gpu.images[i];
        int wanted = image->architecture, own = major * 10 + minor;
        /* Machine code runs on later GPUs of its family, except that for Jetson's. */
        bool family = wanted / 10 == major && wanted != 53 && wanted != 62 && wanted != 72 &&
                      wanted != 87 && own != 53 && own != 62 && own != 72 && own != 87;
        if (wanted == own || (wanted < own && (image->is_source || family)))
            return 0;
        if (!image->is_source)
            tp_append(&built, "%ssm_%d", i ? ", " : "", wanted);
    }
    char name[256] = "";
    tp_cu.device_name(name, sizeof name, device->handle);
    return tp_fail(TVMPACK_BAD_DEVICE,
                   "the library has no code for GPU %d, %s: it is sm_%d%d, and the library is for "
                   "%s; add sm_%d%d to the recipe's \"archs\"",
                   device->index, name, major, minor, built.text, major, minor);
}

static int tp_load_kernels(tp_device *device) {
    const tp_device_image *image = NULL;
    TP_TRY(tp_choose_image(device, &image));
    TP_CU(device_attribute(&device->processors, TP_CU_PROCESSORS, device->handle),
          "asking about the GPU");
    device->starts_early = image->architecture >= 90 && tp_cu_version >= 12030;
    if (device->starts_early)
        TP_CU(device_attribute(&device->most_shared, TP_CU_MOST_SHARED, device->handle),
              "asking about the GPU");
    device->modules = calloc((size_t)tp_gpu.unit_count, sizeof(void *));
    device->functions = calloc((size_t)tp_gpu.function_count, sizeof(void *));
    if (!device->modules || !device->functions)
        return tp_out_of_memory();
    for (int32_t i = 0; i < tp_gpu.unit_count; i++) {
        int result = image->units[i] ? tp_cu.load_module(&device->modules[i], image->units[i]) : 0;
        if (result == TP_CU_NEWER_PTX)
            return tp_driver_too_old(tp_cu_version, tp_gpu.toolkit);
        TP_TRY(tp_cu_check(result, "loading the kernels"));
    }
    for (int32_t i = 0; i < tp_gpu.function_count; i++) {
        const tp_device_function *wanted = &tp_gpu.functions[i];
        void **function = &device->functions[i];
        if (!device->modules[wanted->unit])
            continue;
        TP_CU(find_function(function, device->modules[wanted->unit], wanted->name),
              "loading the kernels");
        int shared = device->starts_early ? device->most_shared : wanted->shared_bytes;
        if (shared > 48 * 1024)
            TP_CU(set_attribute(*function, TP_CU_MAX_DYNAMIC_SHARED, shared),
                  "reserving shared memory");
    }
    return 0;
}

static void tp_drop_device(tp_device *device) {
    bool entered = false;
    /* It fails at exit, once the driver has shut down and freed everything itself. */
    if (device->context && !tp_cu.push_context(device->context)) {
        entered = true;
        if (device->weights)
            tp_cu.release(device->weights);
        for (int32_t i = 0; device->modules && i < tp_gpu.unit_count; i++)
            if (device->modules[i])
                tp_cu.unload_module(device->modules[i]);
    }
    tp_leave(entered);
    if (entered)
        tp_cu.release_context(device->handle);
    free(device->modules);
    free(device->functions);
    *device = (tp_device){.users = 0};
}

static int tp_prepare_device(tp_device *device) {
    TP_CU(device(&device->handle, device->index), "choosing the GPU");
    TP_CU(retain_context(&device->context, device->handle), "starting the GPU");
    bool entered;
    TP_TRY(tp_enter(device, &entered));
    int status = tp_load_kernels(device);
    tp_leave(entered);
    return status;
}

static int tp_find_device(const tp_options *options, tp_device **out) {
    int count = 0, index = options->device;
    TP_TRY(tp_open_driver());
    TP_CU(device_count(&count), "counting the GPUs");
    if (index < 0 || index >= count || index >= TP_MAX_DEVICES)
        return tp_fail(TVMPACK_BAD_DEVICE, "there is no GPU %d: the driver finds %d", index, count);
    tp_device *device = &tp_devices[index];
    device->index = index;
    int mode = tp_set_capture_mode(TP_CU_RELAXED_CAPTURE);
    int status = device->users ? 0 : tp_prepare_device(device);
    if (status)
        tp_drop_device(device);
    else
        *out = device;
    tp_set_capture_mode(mode);
    return status;
}

static int tp_allocate(char **memory, size_t bytes, const char *purpose) {
    int result = tp_cu.allocate(memory, bytes);
    if (result)
        *memory = NULL;
    if (result == TP_CU_OUT_OF_MEMORY)
        return tp_fail(TVMPACK_NO_RESOURCES, "the GPU has no memory left for %zu bytes of %s", bytes,
                       purpose);
    return tp_cu_check(result, "allocating memory");
}

/* The device must be current, and the devices' lock held. `stream` is idle. */
static int tp_upload_weights(tp_device *device, const char *params, void *stream) {
    char *weights = NULL;
    TP_TRY(tp_allocate(&weights, tp_library.params_size, "weights"));
    int result = tp_cu.upload(weights, params, tp_library.params_size, stream);
    int status = tp_cu_check(result ? result : tp_cu.await_stream(stream), "copying the weights");
    if (status)
        tp_cu.release(weights);
    else
        device->weights = weights;
    return status;
}
