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
        reaches = tp_reaches_vendor(run, &(tp_vendor_call){.tensors = (void *[]){tensor, tensor, tensor}});
    }
    tp_offload_call call = {queue->offloads[region.offload], region.tensors, region.sizes, memory,
                            queue->stream, 0};
    TP_TRY(tp_begin_trace(run));
    if (reaches)
        TP_TRY(tp_call_region(run, region.function, call));
    return tp_end_trace(run);
}

/* It is pinned, which makes copies fast, and it only grows. */
static int tp_reserve_on_host(tp_queue *queue, int64_t bytes) {
    if ((uint64_t)bytes <= queue->host_size)
        return 0;
    int mode = TP_CU_RELAXED_CAPTURE; /* another thread may be capturing */
    void *memory = NULL;
    tp_cu.swap_capture_mode(&mode);
    if (queue->host_memory)
        tp_cu.release_host(queue->host_memory);
    int result = tp_cu.allocate_host(&memory, (size_t)bytes, 0);
    tp_cu.swap_capture_mode(&mode);
    queue->host_memory = result ? NULL : memory, queue->host_size = result ? 0 : (size_t)bytes;
    if (result == TP_CU_OUT_OF_MEMORY)
        return tp_fail(TVMPACK_NO_RESOURCES, "out of memory for %" PRId64 " bytes on the host", bytes);
    return tp_cu_check(result, "allocating memory on the host");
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
