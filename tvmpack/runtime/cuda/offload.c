/* Offloaded regions between our kernels: on the stream, or on the host with copies around them. */

static int tp_queue_refuse_capture(tp_queue *queue, const char *entry) {
    int capturing = 0;
    TP_CU(is_capturing(queue->stream, &capturing), "checking the stream");
    if (capturing)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "%s cannot be captured into a CUDA graph, since an "
                       "offload's code must run at every call; see the recipe's \"capture\"", entry);
    return 0;
}

static int tp_launch_on_device(tp_run *run, tp_region region, void *memory) {
    tp_queue *queue = run->model->queue;
    /* We cannot update a vendor's kernels, so a graph is tied to each tensor that they get. */
    bool reaches = true;
    for (int32_t i = 0; i < region.tensor_count; i++) {
        void *tensor = region.tensors[i];
        tp_vendor_call each = {.tensors = (void *[]){tensor, tensor, tensor}};
        reaches = tp_reaches_vendor(run, &each);
    }
    tp_offload_call call = {queue->offloads[region.offload], region.tensors, region.sizes, memory,
                            queue->stream, 0};
    TP_TRY(tp_begin_trace(run));
    if (reaches)
        TP_TRY(tp_call_region(run, region.function, call));
    return tp_end_trace(run);
}

/* It only grows, so a steady run allocates nothing. */
static int tp_reserve_on_host(tp_queue *queue, int64_t bytes) {
    if ((uint64_t)bytes <= queue->host_size)
        return 0;
    tp_free_aligned(queue->host_memory);
    queue->host_memory = tp_alloc_aligned(TP_DEVICE_ALIGNMENT, (size_t)bytes);
    queue->host_size = queue->host_memory ? (size_t)bytes : 0;
    if (!queue->host_memory)
        return tp_fail(TVMPACK_NO_RESOURCES, "out of memory for %" PRId64 " bytes on the host", bytes);
    return 0;
}

static int tp_launch_on_host(tp_run *run, tp_region region, int32_t inputs, const int64_t *bytes,
                             int64_t memory) {
    tp_queue *queue = run->model->queue;
    int64_t starts[TP_MAX_TENSORS], total = tp_device_aligned(tp_max(memory, 1));
    for (int32_t i = 0; i < region.tensor_count; i++)
        starts[i] = total, total = tp_min(total + tp_device_aligned(bytes[i]), TP_HUGE);
    TP_TRY(tp_reserve_on_host(queue, total));
    TP_TRY(tp_begin_trace(run));
    void *tensors[TP_MAX_TENSORS];
    for (int32_t i = 0; i < region.tensor_count; i++) {
        tensors[i] = queue->host_memory + starts[i];
        if (bytes[i] == TP_WEIGHT)
            tensors[i] = (char *)run->model->params->bytes + ((char *)region.tensors[i] - run->weights);
        else if (i < inputs && bytes[i])
            TP_CU(download(tensors[i], region.tensors[i], (size_t)bytes[i], queue->stream),
                  "copying an offload's input");
    }
    TP_CU(await_stream(queue->stream), "running kernels");
    tp_offload_call call = {queue->offloads[region.offload], tensors, region.sizes,
                            queue->host_memory, NULL, 0};
    TP_TRY(tp_call_region(run, region.function, call));
    for (int32_t i = inputs; i < region.tensor_count; i++)
        if (bytes[i])
            TP_CU(upload(region.tensors[i], tensors[i], (size_t)bytes[i], queue->stream),
                  "copying an offload's output");
    /* The next call may be on another stream, and would reuse the memory. */
    TP_CU(await_stream(queue->stream), "copying an offload's output");
    return tp_end_trace(run);
}
