/* What the handles on one device of one context share: the programs and the weights. */

typedef struct tp_device {
    struct tp_device *next;
    int users;
    void *id, *context;
    bool made_context;
    bool is_nvidias;
    int architecture; /* the kernels' TP_ARCH: 900 for NVIDIA's 9.0, and 0 for portable code */
    size_t most_threads;
    uint64_t most_local, most_bytes;
    tp_text name, identity; /* the latter has the driver's version too */
    char build_options[96];

    tp_mutex lock; /* guards the rest */
    void **programs; /* for each function, once it has been needed */
    void *weights;
} tp_device;

static tp_device *tp_devices;

/* Leaves `*value` as it is where the variable is not set. */
static int tp_read_setting(const char *name, long least, long *value) {
    char *text = tp_environment(name), *end = NULL;
    if (!text)
        return 0;
    int status = 0;
    if ((*value = strtol(text, &end, 10)) < least || *end)
        status = tp_fail(TVMPACK_BAD_DEVICE, "%s must be a whole number from %ld up, not \"%.200s\"",
                         name, least, text);
    free(text);
    return status;
}

static int tp_read_architecture(tp_device *device, bool portable) {
    char *extensions;
    int status = tp_cl_text(tp_cl.about_device, device->id, TP_CL_EXTENSIONS, &extensions);
    device->is_nvidias = !status && strstr(extensions, "cl_nv_device_attribute_query");
    free(extensions);
    if (!device->is_nvidias || portable)
        return status;
    unsigned major = 0, minor = 0;
    TP_CL(about_device(device->id, TP_CL_NVIDIA_MAJOR, TP_CL_INTO(major)), "asking about the GPU");
    TP_CL(about_device(device->id, TP_CL_NVIDIA_MINOR, TP_CL_INTO(minor)), "asking about the GPU");
    device->architecture = (int)(major * 100 + minor * 10);
    return 0;
}

static int tp_read_limits(tp_device *device) {
    const char *doing = "asking about the device";
    size_t items[16] = {0};
    uint64_t floats = 0;
    TP_CL(about_device(device->id, TP_CL_MAX_GROUP, TP_CL_INTO(device->most_threads)), doing);
    TP_CL(about_device(device->id, TP_CL_MAX_ITEMS, TP_CL_INTO(items)), doing);
    TP_CL(about_device(device->id, TP_CL_LOCAL_MEMORY, TP_CL_INTO(device->most_local)), doing);
    TP_CL(about_device(device->id, TP_CL_MAX_ALLOCATION, TP_CL_INTO(device->most_bytes)), doing);
    TP_CL(about_device(device->id, TP_CL_FLOAT_CONFIG, TP_CL_INTO(floats)), doing);
    if (items[0] < device->most_threads)
        device->most_threads = items[0];
    /* Some compilers print their warnings. */
    snprintf(device->build_options, sizeof device->build_options, "-w -DTP_ARCH=%d%s",
             device->architecture,
             floats & TP_CL_EXACT_DIVISION ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
    return 0;
}

static int tp_read_names(tp_device *device, void *platform) {
    tp_text version = {.length = 0};
    TP_TRY(tp_cl_append(&device->name, tp_cl.about_device, device->id, TP_CL_DEVICE_NAME));
    TP_TRY(tp_cl_append(&version, tp_cl.about_device, device->id, TP_CL_DEVICE_VERSION));
    if (!strncmp(version.text, "OpenCL 1.0", 10) || !strncmp(version.text, "OpenCL 1.1", 10))
        return tp_fail(TVMPACK_BAD_DEVICE, "%s has %s, and the library needs 1.2; update its driver",
                       device->name.text, version.text);
    tp_append(&device->identity, "%s\n%s\n", device->name.text, version.text);
    TP_TRY(tp_cl_append(&device->identity, tp_cl.about_platform, platform, TP_CL_PLATFORM_NAME));
    tp_append(&device->identity, "\n");
    return tp_cl_append(&device->identity, tp_cl.about_device, device->id, TP_CL_DRIVER_VERSION);
}

/* `context` is the caller's, or NULL for one of our own. */
static int tp_prepare_device(tp_device *device, void *context) {
    void *platform = NULL;
    TP_CL(about_device(device->id, TP_CL_DEVICE_PLATFORM, TP_CL_INTO(platform)),
          "asking about the device");
    TP_TRY(tp_read_names(device, platform));
    TP_TRY(tp_read_limits(device));
    if (!(device->programs = calloc((size_t)tp_gpu.function_count, sizeof(void *))))
        return tp_out_of_memory();
    int result = context ? tp_cl.hold_context(context) : 0;
    if ((device->made_context = !context)) {
        intptr_t properties[] = {TP_CL_CONTEXT_PLATFORM, (intptr_t)platform, 0};
        context = tp_cl.make_context(properties, 1, &device->id, NULL, NULL, &result);
    }
    device->context = result ? NULL : context;
    return tp_cl_check(result, "starting the device");
}

static void tp_free_device(tp_device *device) {
    for (int32_t i = 0; device->programs && i < tp_gpu.function_count; i++)
        if (device->programs[i])
            tp_cl.drop_program(device->programs[i]);
    if (device->weights)
        tp_cl.drop_buffer(device->weights);
    if (device->context)
        tp_cl.drop_context(device->context);
    tp_mutex_destroy(&device->lock);
    free(device->programs);
    free(device);
}

/* Where a caller's command queue leads, if we can use it. */
static int tp_inspect_stream(void *stream, void **context, void **id) {
    uint64_t properties = 0;
    const char *doing = "asking about the command queue";
    TP_CL(about_stream(stream, TP_CL_QUEUE_CONTEXT, TP_CL_INTO(*context)), doing);
    TP_CL(about_stream(stream, TP_CL_QUEUE_DEVICE, TP_CL_INTO(*id)), doing);
    TP_CL(about_stream(stream, TP_CL_QUEUE_PROPERTIES, TP_CL_INTO(properties)), doing);
    if (properties & TP_CL_OUT_OF_ORDER)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the command queue must run its commands in order; "
                       "create it without CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE");
    return 0;
}

static int tp_find_device(const tp_options *options, tp_device **out) {
    void *context = NULL, *id = NULL;
    long portable = 0;
    TP_TRY(tp_read_setting("TVMPACK_OPENCL_PORTABLE", 0, &portable));
    TP_TRY(tp_open_driver());
    TP_TRY(options->stream ? tp_inspect_stream(options->stream, &context, &id)
                           : tp_choose_device(options, &id));
    tp_device *device = calloc(1, sizeof *device), *known = tp_devices;
    if (!device)
        return tp_out_of_memory();
    tp_mutex_init(&device->lock);
    device->id = id;
    int status = tp_read_architecture(device, portable != 0);
    for (; known; known = known->next)
        if (known->id == id && known->architecture == device->architecture &&
            (context ? known->context == context : known->made_context))
            break;
    if (!status && !known)
        status = tp_prepare_device(device, context);
    if (status || known)
        tp_free_device(device);
    else
        device->next = tp_devices, tp_devices = known = device;
    if (!status)
        *out = known;
    return status;
}

static void tp_drop_device(tp_device *device) {
    tp_device **link = &tp_devices;
    while (*link != device)
        link = &(*link)->next;
    *link = device->next;
    tp_free_device(device);
}

static int tp_allocate(const tp_device *device, uint64_t flags, uint64_t bytes, const char *purpose,
                       const char *remedy, void **buffer) {
    int result = 0;
    if (bytes > device->most_bytes)
        return tp_fail(TVMPACK_NO_RESOURCES,
                       "the %s need a buffer of %" PRIu64 " bytes, but %s allows %" PRIu64
                       " (CL_DEVICE_MAX_MEM_ALLOC_SIZE); %s",
                       purpose, bytes, device->name.text, device->most_bytes, remedy);
    *buffer = tp_cl.make_buffer(device->context, flags, (size_t)bytes, NULL, &result);
    if (result == TP_CL_ALLOCATION_FAILURE)
        return tp_fail(TVMPACK_NO_RESOURCES, "%s has no memory left for %" PRIu64 " bytes of %s",
                       device->name.text, bytes, purpose);
    return tp_cl_check(result, "allocating memory");
}

/* The device's lock is held. A queue of its own keeps this from waiting for the caller's work. */
static int tp_upload_weights(tp_device *device, const char *params) {
    void *weights = NULL;
    int result = 0;
    TP_TRY(tp_allocate(device, TP_CL_READ_ONLY, tp_library.params_size, "weights",
                       "split the model, or store its weights in 16 bits", &weights));
    void *stream = tp_cl.make_stream(device->context, device->id, 0, &result);
    if (!result) {
        result = tp_cl.write(stream, weights, true, 0, tp_library.params_size, params, 0, NULL, NULL);
        /* A blocking write promises only that the source is free. */
        result = result ? result : tp_cl.finish(stream);
        tp_cl.drop_stream(stream);
    }
    if (result)
        tp_cl.drop_buffer(weights);
    else
        device->weights = weights;
    return tp_cl_check(result, "copying the weights");
}
