/* For loaders that never call open: the handles that they share, one for each device, which the
 * first call creates; and the adapter for tvm_ffi. */

enum { TP_FFI_TENSOR_OBJECT = 70 };
#define TP_FFI_OBJECT_HEADER 24
#if TP_GPU && TP_OPENCL
enum { TP_FFI_DEVICE = kDLOpenCL, TP_USES_OPENCL = true };
#else
enum { TP_FFI_DEVICE = kDLCUDA, TP_USES_OPENCL = false };
#endif

static tp_model *tp_implicit_models[TP_MAX_DEVICES];
static bool tp_stays_loaded;

/* The classic executor hands each kernel its weights, so it needs no params here. */
static int tp_implicit_open(int32_t device, void *stream, bool with_params) {
    if (device < 0 || device >= TP_MAX_DEVICES)
        return tp_fail(TVMPACK_BAD_DEVICE, "there is no GPU %d", (int)device);
    tp_model **model = &tp_implicit_models[device];
    tp_options options = {.size = sizeof options, .device = device};
    /* An OpenCL stream brings the context that the caller's buffers are in. */
    options.stream = TP_USES_OPENCL ? stream : NULL;
    tp_lock(&tp_implicit_lock);
    /* At exit, OpenCL's drivers are torn down before we could release anything. */
    tp_stays_loaded = tp_stays_loaded || TP_USES_OPENCL || tp_stay_loaded_for_threads();
    int status = *model ? 0 : tp_create(&options, model);
    if (!status && with_params && !tp_has_params(*model)) {
        tp_params *params = NULL;
        if ((status = tp_params_from_file(NULL, &params)))
            tp_release_params(params);
        else
            status = tp_use_params(*model, params);
    }
    tp_unlock(&tp_implicit_lock);
    return status;
}

/* Looked up late, so that the library does not need tvm_ffi where nobody uses it. */
static tp_function tp_ffi_function(const char *name) {
    void *ffi = tp_shared_library_open(TP_LIBRARY_FILE("tvm_ffi"), true);
    tp_function found = tp_shared_library_find(ffi, name);
    tp_shared_library_close(ffi);
    return found;
}

#if TP_GPU
/* That of the first tensor which is on one, and the stream that tvm_ffi has for it. */
static int32_t tp_ffi_device(DLTensor *const *tensors, void **stream) {
    typedef void *(*tp_get_stream)(int32_t device_type, int32_t device);
    static _Atomic(tp_get_stream) get_stream;
    int32_t device = 0;
    for (int32_t i = TP_MAX_TENSORS - 1; i >= 0; i--)
        if (tensors[i] && tp_is_device_memory(tensors[i]->device))
            device = tensors[i]->device.device_id;
    if (!get_stream)
        get_stream = (tp_get_stream)tp_ffi_function("TVMFFIEnvGetStream");
    tp_get_stream found = get_stream;
    *stream = found ? found(TP_FFI_DEVICE, device) : NULL;
    return device;
}
#else
static int32_t tp_ffi_device(TP_OPTIONAL DLTensor *const *tensors, TP_OPTIONAL void **stream) {
    return 0;
}
#endif

__attribute__((destructor)) static void tp_unload(void) {
    if (tp_stays_loaded)
        return;
    tp_lock(&tp_implicit_lock);
    /* At exit another thread may still be in a call; its memory must then stay. */
    if (!tp_implicit_calls) {
        for (int i = 0; i < TP_MAX_DEVICES; i++) {
            tp_close(tp_implicit_models[i]);
            tp_implicit_models[i] = NULL;
        }
        free(tp_library_folder);
        tp_library_folder = NULL;
    }
    tp_unlock(&tp_implicit_lock);
}

static int tp_ffi_run(const char *name, const tp_ffi_any *args, int32_t count) {
    DLTensor *tensors[TP_MAX_TENSORS] = {0};
    /* A count above the limit matches no entry, and is refused before any tensor is read. */
    for (int32_t i = 0; i < count && i < TP_MAX_TENSORS; i++) {
        if (args[i].type == TP_DLTENSOR_POINTER)
            tensors[i] = args[i].value.pointer;
        else if (args[i].type == TP_FFI_TENSOR_OBJECT)
            tensors[i] = (DLTensor *)((char *)args[i].value.pointer + TP_FFI_OBJECT_HEADER);
    }
    /* Its tensors' shapes belong to their owners, and must not change. */
    for (int32_t i = 0; i < tp_library.entry_count; i++) {
        const tvmpack_signature *entry = &tp_library.entries[i].signature;
        bool is_meant = !strcmp(entry->name, name) || !strcmp(entry->function, name);
        if (is_meant && tp_library.entries[i].found_shapes)
            return tp_fail(TVMPACK_BAD_ARGUMENT,
                           "%s has outputs whose sizes depend on the data, which tvm_ffi cannot "
                           "return; use tvmpack.load or the C API", name);
    }
    void *stream = NULL;
    int32_t device = tp_ffi_device(tensors, &stream);
    TP_TRY(tp_implicit_open(device, stream, true));
    return tp_enqueue(tp_implicit_models[device], name, tensors, count, stream);
}

TP_SHARED int tp_ffi_call(const char *name, const void *args, int32_t count) {
    tp_implicit_calls++;
    int status = tp_ffi_run(name, args, count);
    tp_implicit_calls--;
    if (!status)
        return 0;
    typedef void (*tp_set_error)(const char *kind, const char *message);
    tp_set_error set_error = (tp_set_error)tp_ffi_function("TVMFFIErrorSetRaisedFromCStr");
    if (set_error)
        set_error(status == TVMPACK_BAD_ARGUMENT ? "ValueError" : "RuntimeError", tp_error());
    return -1;
}
