/* The adapter for the graph executor of TVM 0.19 and earlier, which calls one node at a time. */

enum { TP_CLASSIC_NDARRAY = 13 };

typedef union {
    void *pointer;
    int64_t integer;
} tp_classic_value;

/* The classic loader fills this in. */
TP_EXPORT TP_MERGED void (*__TVMAPISetLastError)(const char *) = NULL;

static int tp_classic_run(const tp_node *node, const tp_classic_value *args, const int *codes,
                          int count) {
    if (count != node->count)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "%s takes %d tensors, but got %d", node->name,
                       (int)node->count, count);
    TP_TRY(tp_implicit_open(0, NULL, false));
    tp_run run = {.model = tp_implicit_models[0], .entry = node->name};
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

TP_SHARED int tp_classic_call(const tp_node *node, const void *args, const int *codes, int count) {
    tp_implicit_calls++;
    int status = tp_classic_run(node, args, codes, count);
    tp_implicit_calls--;
    if (!status)
        return 0;
    if (__TVMAPISetLastError)
        __TVMAPISetLastError(tp_error());
    return -1;
}
