/* Adapters for loaders that never call open: tvm_ffi, and the graph executor of TVM 0.19 and
 * earlier. They share one handle, which the first call creates. */

enum { TP_CLASSIC_NDARRAY = 13, TP_FFI_TENSOR_OBJECT = 70 };
#define TP_FFI_OBJECT_HEADER 24

typedef union {
    void *pointer;
    int64_t integer;
} tp_classic_value;

static tp_model *tp_implicit_model;
static bool tp_stays_loaded;

/* The classic executor hands each kernel its weights, so it needs no params here. */
static int tp_implicit_open(bool with_params) {
    tp_lock(&tp_implicit_lock);
    tp_stays_loaded = tp_stays_loaded || tp_stay_loaded_for_threads();
    int status = tp_implicit_model ? 0 : tp_create(NULL, &tp_implicit_model);
    if (!status && with_params && !tp_implicit_model->params) {
        tp_params *params = NULL;
        if ((status = tp_params_from_file(NULL, &params)))
            tp_release_params(params);
        else
            tp_implicit_model->params = params;
    }
    tp_unlock(&tp_implicit_lock);
    return status;
}

__attribute__((destructor)) static void tp_unload(void) {
    if (tp_stays_loaded)
        return;
    tp_lock(&tp_implicit_lock);
    /* At exit another thread may still be in a call; its memory must then stay. */
    if (!tp_implicit_calls) {
        tp_close(tp_implicit_model);
        tp_implicit_model = NULL;
        free(tp_library_folder);
        tp_library_folder = NULL;
        tp_drop_error_key();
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
    TP_TRY(tp_implicit_open(true));
    return tp_call(tp_implicit_model, name, tensors, count);
}

static int tp_ffi_call(const char *name, const void *args, int32_t count) {
    tp_implicit_calls++;
    int status = tp_ffi_run(name, args, count);
    tp_implicit_calls--;
    if (!status)
        return 0;
    /* Looked up late, so that the library does not need tvm_ffi where nobody uses it. */
    typedef void (*tp_set_error)(const char *kind, const char *message);
    void *ffi = tp_shared_library_open(TP_LIBRARY_FILE("tvm_ffi"), true);
    tp_set_error set_error =
        (tp_set_error)tp_shared_library_find(ffi, "TVMFFIErrorSetRaisedFromCStr");
    if (set_error)
        set_error(status == TVMPACK_BAD_ARGUMENT ? "ValueError" : "RuntimeError", tp_error());
    tp_shared_library_close(ffi);
    return -1;
}

/* The classic loader fills this in. */
TP_EXPORT TP_MERGED void (*__TVMAPISetLastError)(const char *) = NULL;

static int tp_classic_run(const tp_node *node, const tp_classic_value *args, const int *codes,
                          int count) {
    if (count != node->count)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "%s takes %d tensors, but got %d", node->name,
                       (int)node->count, count);
    TP_TRY(tp_implicit_open(false));
    tp_run run = {.model = tp_implicit_model, .entry = node->name};
    for (int i = 0; i < count; i++) {
        bool is_tensor = codes[i] == TP_DLTENSOR_POINTER || codes[i] == TP_CLASSIC_NDARRAY;
        const DLTensor *tensor = is_tensor ? args[i].pointer : NULL;
        tp_extent extent = {.dense = false};
        if (tensor && tensor->dtype.bits && tensor->device.device_type == kDLCPU)
            extent = tp_extent_of(tensor);
        if (!extent.dense || extent.bytes != node->bytes[i] || (extent.bytes && !tensor->data))
            return tp_fail(TVMPACK_BAD_ARGUMENT,
                           "%s: argument %d must be a dense CPU tensor of %" PRId64 " bytes",
                           node->name, i, node->bytes[i]);
        run.io[i] = extent.data;
    }
    return tp_execute(&run, node->run, NULL, 0, node->scratch);
}

static int tp_classic_call(const tp_node *node, const void *args, const int *codes, int count) {
    tp_implicit_calls++;
    int status = tp_classic_run(node, args, codes, count);
    tp_implicit_calls--;
    if (!status)
        return 0;
    if (__TVMAPISetLastError)
        __TVMAPISetLastError(tp_error());
    return -1;
}
