/* Show a layer's result to the caller's function: on the host, and in the model's own layout. */

TP_SHARED bool tp_is_watched(const tp_run *run) { return run->model->watch != NULL; }

/* Between the result and its copy in `host`, which has the same layout. */
static int tp_move_shown(TP_OPTIONAL tp_run *run, const tp_shown *shown, char *host, size_t bytes,
                         bool back) {
#if TP_GPU
    tp_queue *queue = run->model->queue;
    if (!shown->on_host && !back)
        return tp_queue_download(queue, host, shown->data, bytes);
    if (!shown->on_host) {
        TP_TRY(tp_queue_upload(queue, shown->data, host, bytes));
        return tp_queue_wait(queue);
    }
#endif
    memcpy(back ? shown->data : host, back ? host : shown->data, bytes);
    return 0;
}

TP_SHARED int tp_show(tp_run *run, const tp_shown *shown, const char *name, DLDataType type,
                      int32_t ndim, int64_t *shape, int64_t *strides) {
    DLTensor stored = {NULL, {kDLCPU, 0}, ndim, type, shape, strides, 0};
    size_t bytes = (size_t)tp_extent_of(&stored).bytes;
    char *host = tp_alloc_aligned(TP_ALIGNMENT, bytes + 1);
    char *dense = tp_alloc_aligned(TP_ALIGNMENT, bytes + 1);
    int status = 0;
    if (!host || !dense)
        status = tp_fail(TVMPACK_NO_RESOURCES, "out of memory for a copy of \"%s\"", name);
    else if (bytes && !(status = tp_move_shown(run, shown, host, bytes, false)))
        tp_copy(&stored, 0, host, dense, false);
    run->next_layer = shown->index + 1;
    tvmpack_layer layer = {shown->index, name, shown->build, stored};
    layer.tensor.data = dense, layer.tensor.strides = NULL;
    if (!status && run->model->watch(run->model->watch_user, &layer) && bytes) {
        tp_copy(&stored, 0, host, dense, true);
        status = tp_move_shown(run, shown, host, bytes, true);
    }
    tp_free_aligned(host);
    tp_free_aligned(dense);
    return status;
}
