/* The Python loader's short way in, for plain PyTorch tensors on the handle's GPU. A launch takes
 * less time than Python needs to check, describe and allocate its tensors, so that is done here.
 * Python's objects are `void *`, and the loader hands over the functions that we need. */

/* Version 1 of DLPackExchangeAPI. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *to_managed, *from_managed;
    int (*describe)(void *object, DLTensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device, void **stream);
} tp_exchange;

typedef struct {
    tp_model *model;
    const char *entry;
    const tp_exchange *exchange;

    void *none, *untrue, *tuple_type, *plain_types[2], *is_neg, *requires_grad;
    void *empty;  /* takes a shape, strides and a type, and uses the current device */
    void *dtypes; /* for each entry, those of its outputs */

    void *(*tuple)(ptrdiff_t size);
    ptrdiff_t (*size)(void *tuple);
    void *(*item)(void *tuple, ptrdiff_t position);
    int (*set_item)(void *tuple, ptrdiff_t position, void *stolen);
    void *(*integer)(long long value);
    void *(*call)(void *callable, ...);
    void *(*attribute)(void *object, void *name);
    void *(*type)(void *object);
    void (*hold)(void *object);
    void (*drop)(void *object);
    void (*clear_error)(void);
    void *(*release_interpreter)(void);
    void (*take_interpreter)(void *state);
} tp_python;

/* Takes over the reference to `result`. */
static bool tp_is(const tp_python *py, void *result, void *expected) {
    py->drop(result);
    return result == expected;
}

static bool tp_describe(const tp_python *py, void *object, bool written, DLTensor *tensor) {
    bool plain = tp_is(py, py->type(object), py->plain_types[0]) ||
                 tp_is(py, py->type(object), py->plain_types[1]);
    /* A negated view's memory holds the opposite of its values. */
    return plain && tp_is(py, py->call(py->is_neg, object, NULL), py->untrue) &&
           (!written || tp_is(py, py->attribute(object, py->requires_grad), py->untrue)) &&
           !py->exchange->describe(object, tensor) && tensor->device.device_type == kDLCUDA &&
           tensor->device.device_id == py->model->device;
}

static void *tp_new_tensor(const tp_python *py, const int64_t *shape, int32_t rank, void *dtype) {
    void *sizes = py->tuple(rank), *strides = sizes ? py->tuple(rank) : NULL;
    bool whole = strides != NULL;
    for (int64_t axis = rank - 1, stride = 1; whole && axis >= 0; axis--) {
        void *size = py->integer(shape[axis]), *step = py->integer(stride);
        py->set_item(sizes, axis, size), py->set_item(strides, axis, step);
        whole = size && step, stride = tp_mul(stride, tp_max(shape[axis], 1));
    }
    void *tensor = whole ? py->call(py->empty, sizes, strides, dtype, NULL) : NULL;
    py->drop(sizes), py->drop(strides);
    return tensor;
}

/* A tensor or a tuple of them, as the call returns it; or NULL. */
static void *tp_new_outputs(const tp_python *py, const tp_binding *binding) {
    const tvmpack_signature *signature = &binding->entry->signature;
    void *dtypes = py->item(py->dtypes, binding->entry - tp_library.entries);
    void *several = signature->output_count == 1 ? NULL : py->tuple(signature->output_count);
    for (int32_t i = 0; i < signature->output_count; i++) {
        int32_t position = signature->input_count + i;
        void *tensor = tp_new_tensor(py, tp_bound_shape(binding, position),
                                     signature->tensors[position].ndim, py->item(dtypes, i));
        if (signature->output_count == 1)
            return tensor;
        if (!tensor || !several) {
            py->drop(tensor), py->drop(several);
            return NULL;
        }
        py->set_item(several, i, tensor);
    }
    return several;
}

/* Sets `*outputs` to a reference of its own, even if it then gives up with -1. */
static int tp_try_call(const tp_python *py, void *inputs, void *out, void **outputs) {
    DLTensor described[TP_MAX_TENSORS], *tensors[TP_MAX_TENSORS];
    int32_t count = (int32_t)tp_min(py->size(inputs), TP_MAX_TENSORS);
    for (int32_t i = 0; i < count; i++)
        if (!tp_describe(py, py->item(inputs, i), false, tensors[i] = &described[i]))
            return -1;
    tp_binding binding;
    if (tp_bind(&binding, py->entry, tensors, count, false))
        return -1;
    const tvmpack_signature *signature = &binding.entry->signature;
    if (out != py->none)
        py->hold(*outputs = out);
    else if (!(*outputs = tp_new_outputs(py, &binding)))
        return -1;
    bool several = signature->output_count > 1;
    if (several && (!tp_is(py, py->type(*outputs), py->tuple_type) ||
                    py->size(*outputs) != signature->output_count))
        return -1;
    for (int32_t i = 0; i < signature->output_count; i++, count++) {
        void *output = several ? py->item(*outputs, i) : *outputs;
        tensors[count] = &described[count];
        /* Our own are plain, but another device may have been current. */
        if (out == py->none ? py->exchange->describe(output, tensors[count]) ||
                                  tensors[count]->device.device_id != py->model->device
                            : !tp_describe(py, output, true, tensors[count]))
            return -1;
    }
    void *stream = NULL;
    if (py->exchange->current_stream(kDLCUDA, py->model->device, &stream))
        return -1;
    void *state = py->release_interpreter();
    int status = tp_enqueue(py->model, signature->name, tensors, count, stream);
    py->take_interpreter(state);
    return status;
}

/* Called with Python's lock. It returns the outputs; or a status, which is -1 if nothing was done
 * and the loader must take its long way. */
TP_EXPORT void *TP_API(python_call)(const tp_python *py, void *inputs, void *out) {
    void *outputs = NULL;
    int status = tp_try_call(py, inputs, out, &outputs);
    if (!status)
        return outputs;
    py->clear_error();
    py->drop(outputs);
    return py->integer(status);
}
