/* The Python loader's short way in. A launch takes less time than Python needs to describe its
 * tensors, so they are read here, through DLPack's exchange table. */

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
    /* From Python's stable interface. */
    ptrdiff_t (*tuple_size)(void *tuple);
    void *(*tuple_item)(void *tuple, ptrdiff_t position);
    void *(*release_interpreter)(void);
    void (*take_interpreter)(void *state);
} tp_python_call;

/* It is called with Python's lock. -1 means that Python has an exception. */
TP_EXPORT int TP_API(python_call)(const tp_python_call *call, void *tuple) {
    DLTensor described[TP_MAX_TENSORS], *tensors[TP_MAX_TENSORS];
    int32_t count = (int32_t)tp_min(call->tuple_size(tuple), TP_MAX_TENSORS + 1);
    /* A count above the limit matches no entry, and is refused before any tensor is read. */
    for (int32_t i = 0; i < count && i < TP_MAX_TENSORS; i++)
        if (call->exchange->describe(call->tuple_item(tuple, i), tensors[i] = &described[i]))
            return -1;
    void *stream = NULL;
    if (call->exchange->current_stream(kDLCUDA, call->model->device, &stream))
        return -1;
    void *state = call->release_interpreter();
    int status = tp_enqueue(call->model, call->entry, tensors, count, stream);
    call->take_interpreter(state);
    return status;
}
