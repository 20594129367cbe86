/* A handle's arena, and the order of its calls on the caller's streams. */

static bool tp_is_device_memory(DLDevice device) {
    enum { MANAGED = 13 };
    return device.device_type == kDLCUDA || (int)device.device_type == MANAGED;
}

static int tp_prepare_queue(tp_queue *queue, const tp_options *options) {
    const char *doing = "opening the GPU";
    void *status = NULL;
    TP_CU(make_stream(&queue->own_stream, TP_CU_NON_BLOCKING), doing);
    TP_CU(make_event(&queue->arena_free, TP_CU_NO_TIMING), doing);
    TP_CU(allocate_host(&status, sizeof *queue->status, TP_CU_MAPPED), doing);
    *(queue->status = status) = 0;
    TP_CU(host_on_device(&queue->status_on_device, status, 0), doing);
#if TP_CUBLAS
    TP_TRY(tp_open_cublas(queue));
#endif
#if TP_CUDNN
    TP_TRY(tp_open_cudnn(queue));
#endif
#if TP_OFFLOADS
    TP_TRY(tp_open_offloads(queue->offloads, NULL));
#endif
    bool replays = options->cuda_graph ? options->cuda_graph > 0 : tp_gpu.replays;
    return replays ? tp_open_graphs(queue) : 0;
}

static int tp_queue_open(const tp_options *options, tp_queue **out) {
    tp_queue *queue = *out = calloc(1, sizeof *queue);
    if (!queue)
        return tp_out_of_memory();
    queue->stream = options->stream;
    bool entered;
    TP_TRY(tp_retain_device(options, &queue->device));
    TP_TRY(tp_enter(queue->device, &entered));
    int mode = tp_set_capture_mode(TP_CU_RELAXED_CAPTURE);
    int status = tp_prepare_queue(queue, options);
    tp_set_capture_mode(mode);
    tp_leave(entered);
    return status;
}

static int tp_queue_share_weights(tp_queue *queue, const char *params, const char **weights) {
    bool entered;
    TP_TRY(tp_enter(queue->device, &entered));
    int mode = tp_set_capture_mode(TP_CU_RELAXED_CAPTURE);
    tp_device *device = queue->device;
    tp_lock(&tp_devices_lock);
    int status = device->weights ? 0 : tp_upload_weights(device, params, queue->own_stream);
    *weights = device->weights;
    tp_unlock(&tp_devices_lock);
    tp_set_capture_mode(mode);
    tp_leave(entered);
    return status;
}

static void tp_release_resources(tp_queue *queue) {
    if (queue->arena_free)
        tp_cu.await_event(queue->arena_free);
    tp_forget_graphs(queue);
#if TP_CUBLAS
    tp_close_cublas(queue);
#endif
#if TP_CUDNN
    tp_close_cudnn(queue);
#endif
    if (queue->arena)
        tp_cu.release(queue->arena);
    /* This waits for kernels that may still write to it. */
    if (queue->status)
        tp_cu.release_host((void *)queue->status);
#if TP_OFFLOADS
    tp_close_offloads(queue->offloads);
#endif
    void *events[] = {queue->arena_free, queue->timer[0], queue->timer[1]};
    for (int i = 0; i < 3; i++)
        if (events[i])
            tp_cu.drop_event(events[i]);
    if (queue->own_stream)
        tp_cu.drop_stream(queue->own_stream);
}

static void tp_queue_close(tp_queue *queue) {
    if (!queue)
        return;
    if (queue->device) {
        int mode = tp_set_capture_mode(TP_CU_RELAXED_CAPTURE);
        if (!tp_cu.push_context(queue->device->context)) {
            tp_release_resources(queue);
            tp_leave(true);
        }
        tp_release_device(queue->device);
        tp_set_capture_mode(mode);
    }
    free(queue->graphs);
    free(queue);
}

static volatile int32_t *tp_queue_fault(tp_queue *queue) { return queue->status; }

static size_t tp_queue_arena_size(const tp_queue *queue) { return queue->arena_size; }

static int tp_grow_arena(tp_queue *queue, size_t bytes) {
    tp_forget_graphs(queue);
    /* Freeing at once would wait for the whole GPU. Some older ones cannot do otherwise. */
    if (queue->arena && tp_cu.release_later(queue->arena, queue->stream))
        tp_cu.release(queue->arena);
    queue->arena_size = 0;
    TP_TRY(tp_allocate(&queue->arena, bytes, "intermediate results"));
    TP_CU(fill(queue->arena, 0, TP_COUNTER_BYTES, queue->stream), "preparing the arena");
    queue->arena_size = bytes;
    return 0;
}

/* The caller's graph may run at any time, beside our later calls, so it owns an arena. */
static int tp_arena_in_capture(tp_queue *queue, size_t bytes, char **arena) {
    TP_CU(allocate_later(arena, bytes, queue->stream), "joining the caller's capture");
    queue->captured_arena = queue->unset_counters = *arena;
    return 0;
}

static int tp_queue_begin(tp_queue *queue, void *stream, size_t bytes, bool uses_host, char **arena) {
    queue->stream = stream;
    queue->uses_arena = queue->in_callers_capture = false;
    TP_TRY(tp_enter(queue->device, &queue->entered));
    int capturing = 0;
    if (bytes || queue->graphs)
        TP_CU(is_capturing(stream, &capturing), "checking the stream");
    queue->in_callers_capture = capturing;
    if (capturing && uses_host)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "a call that is being captured into a CUDA graph "
                                             "needs all its tensors on the GPU");
    if (!bytes)
        return 0;
    if (capturing)
        return tp_arena_in_capture(queue, bytes, arena);
    /* Each thread's default stream has the same name, as may a stream and its successor. */
    if (queue->arena && (stream != queue->arena_stream || stream == (void *)2))
        TP_CU(follow_event(stream, queue->arena_free, 0), "ordering two streams");
    if (bytes > queue->arena_size) {
        int mode = tp_set_capture_mode(TP_CU_RELAXED_CAPTURE);
        int status = tp_grow_arena(queue, bytes);
        tp_set_capture_mode(mode);
        TP_TRY(status);
    }
    queue->uses_arena = true, queue->arena_stream = stream;
    *arena = queue->arena;
    return 0;
}

static int tp_queue_end(tp_queue *queue) {
    int result = 0;
    if (queue->captured_arena)
        result = tp_cu.release_later(queue->captured_arena, queue->stream);
    if (queue->uses_arena)
        result = tp_cu.record_event(queue->arena_free, queue->stream);
    queue->captured_arena = queue->unset_counters = NULL;
    tp_leave(queue->entered);
    return tp_cu_check(result, "running kernels");
}

static int tp_queue_refuse_capture(tp_queue *queue, const tp_entry *entry) {
    int capturing = 0;
    TP_CU(is_capturing(queue->stream, &capturing), "checking the stream");
    if (capturing)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "%s cannot be captured into a CUDA graph, since %s",
                       entry->signature.name, entry->runs_every_time);
    return 0;
}

static int tp_queue_upload(tp_queue *queue, char *to, const void *from, size_t bytes) {
    return tp_cu_check(tp_cu.upload(to, from, bytes, queue->stream), "copying an input");
}

static int tp_queue_start_download(tp_queue *queue, void *to, const char *from, size_t bytes) {
    return tp_cu_check(tp_cu.download(to, from, bytes, queue->stream), "copying an output");
}

static int tp_queue_download(tp_queue *queue, void *to, const char *from, size_t bytes) {
    TP_TRY(tp_queue_start_download(queue, to, from, bytes));
    return tp_cu_check(tp_cu.await_stream(queue->stream), "running kernels");
}

static bool tp_queue_has(tp_queue *queue, int32_t function) {
    return queue->device->functions[function] != NULL;
}

static int tp_encode_view(tp_cu_map *map, const tp_view *view, char *start) {
    uint64_t shape[3], strides[2];
    for (int i = 0; i < 3; i++)
        shape[i] = (uint64_t)view->shape[i];
    for (int i = 0; i < 2; i++)
        strides[i] = (uint64_t)(view->strides[i] * view->item);
    uint32_t box[] = {view->box[0], view->box[1], 1}, steps[] = {1, 1, 1};
    TP_CU(encode_map(map, view->item == 2 ? TP_CU_16_BITS : TP_CU_32_BITS, 3, start, shape, strides,
                     box, steps, 0, TP_CU_SWIZZLE_128, TP_CU_FETCH_128, 0),
          "describing a matrix");
    return 0;
}

/* A kernel that starts early finds only some multiprocessors free, and would crowd all its blocks
 * onto those. A small grid of products therefore asks for shared memory that it does not use. */
static unsigned tp_shared_bytes(const tp_device *device, int32_t needed, int64_t blocks) {
    int64_t each = (blocks + device->processors - 1) / device->processors;
    bool spreads = device->starts_early && needed > 8192 && each <= 8;
    return (unsigned)tp_max(needed, spreads ? (device->most_shared + 1024) / (each + 1) + 128 : 0);
}

static int tp_queue_launch(tp_queue *queue, const tp_launch_info *launch) {
    tp_grid grid = launch->grid;
    if (queue->unset_counters && grid.divisions > 1 && grid.function != TP_PAD_FUNCTION) {
        TP_CU(fill(queue->unset_counters, 0, TP_COUNTER_BYTES, queue->stream), "clearing counters");
        queue->unset_counters = NULL;
    }
    tp_cu_map maps[TP_MAX_VIEWS];
    for (int32_t i = 0; i < grid.view_count; i++) {
        TP_TRY(tp_encode_view(launch->views[i] = &maps[i], &grid.views[i], launch->matrices[i]));
        grid.blocks = tp_min(grid.blocks, queue->device->processors);
    }
    const tp_device_function *info = &tp_gpu.functions[grid.function];
    tp_cu_kernel_node kernel = {
        .function = queue->device->functions[grid.function],
        .grid = {(unsigned)grid.blocks, (unsigned)grid.divisions, 1},
        .block = {(unsigned)info->threads, 1, 1},
        .shared_bytes =
            tp_shared_bytes(queue->device, info->shared_bytes, grid.blocks * grid.divisions),
        .arguments = launch->arguments,
    };
    return tp_submit(queue, &kernel, launch->tensor_count);
}

static int tp_launch_now(tp_queue *queue, const tp_cu_kernel_node *k) {
    int result;
    if (queue->device->starts_early) {
        tp_cu_attribute early = {TP_CU_MAY_START_EARLY, {1}};
        tp_cu_launch config = {{k->grid[0], k->grid[1], 1}, {k->block[0], 1, 1}, k->shared_bytes,
                               queue->stream, &early, 1};
        result = tp_cu.launch_with(&config, k->function, k->arguments, NULL);
    } else {
        result = tp_cu.launch(k->function, k->grid[0], k->grid[1], 1, k->block[0], 1, 1,
                              k->shared_bytes, queue->stream, k->arguments, NULL);
    }
    return tp_cu_check(result, "launching a kernel");
}

static int tp_queue_start_timer(tp_queue *queue) {
    for (int i = 0; i < 2; i++)
        if (!queue->timer[i])
            TP_CU(make_event(&queue->timer[i], 0), "timing a kernel");
    /* Else the time would include the host's work of launching, which is longer than many kernels. */
    void *never = NULL, *arguments[] = {&never, &(int32_t){12000}};
    void *pause = queue->device->functions[TP_PAUSE_FUNCTION];
    TP_CU(launch(pause, 1, 1, 1, 256, 1, 1, 0, queue->stream, arguments, NULL), "timing a kernel");
    return tp_cu_check(tp_cu.record_event(queue->timer[0], queue->stream), "timing a kernel");
}

static int tp_queue_read_timer(tp_queue *queue, double *seconds) {
    float milliseconds = 0;
    TP_CU(record_event(queue->timer[1], queue->stream), "timing a kernel");
    TP_CU(await_event(queue->timer[1]), "running kernels");
    TP_CU(elapsed(&milliseconds, queue->timer[0], queue->timer[1]), "timing a kernel");
    *seconds = milliseconds / 1e3;
    return 0;
}

static int tp_queue_wait(tp_queue *queue) {
    bool entered;
    TP_TRY(tp_enter(queue->device, &entered));
    int result = tp_cu.await_stream(queue->stream);
    tp_leave(entered);
    return tp_cu_check(result, "running kernels");
}
