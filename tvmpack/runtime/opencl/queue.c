/* A handle's arena and fault word, and the order of its calls on the caller's streams. */

static const char tp_zeros[TP_COUNTER_BYTES];

static int tp_choose_cache(tp_queue *queue, const char *folder) {
    if (!folder)
        queue->cache = tp_environment("TVMPACK_OPENCL_CACHE");
    else if (*folder && !(queue->cache = strdup(folder)))
        return tp_out_of_memory();
    return 0;
}

static int tp_open_streams(tp_queue *queue, void *given) {
    const tp_device *device = queue->device;
    int result = given ? tp_cl.hold_stream(given) : 0;
    if ((queue->made_home = !given))
        given = tp_cl.make_stream(device->context, device->id, 0, &result);
    TP_TRY(tp_cl_check(result, "opening the device"));
    TP_CL(hold_stream(queue->home = given), "opening the device");
    queue->stream = given;
    return 0;
}

static int tp_queue_open(const tp_options *options, tp_queue **out) {
    tp_queue *queue = *out = calloc(1, sizeof *queue);
    if (!queue || !(queue->groups = calloc((size_t)tp_gpu.function_count, sizeof *queue->groups)) ||
        !(queue->sites = calloc((size_t)tp_gpu.node_count + 1, sizeof *queue->sites)))
        return tp_out_of_memory();
    long cap = INT32_MAX;
    TP_TRY(tp_read_setting("TVMPACK_OPENCL_MAX_GROUP", 1, &cap));
    TP_TRY(tp_choose_cache(queue, options->opencl_cache));
    TP_TRY(tp_retain_device(options, &queue->device));
    const tp_device *device = queue->device;
    queue->most_threads = (size_t)cap < device->most_threads ? (size_t)cap : device->most_threads;
    TP_TRY(tp_open_streams(queue, options->stream));
    int result = 0;
    queue->status = tp_cl.make_buffer(device->context, TP_CL_READ_WRITE | TP_CL_COPIES_HOST,
                                      sizeof queue->fetched, &queue->fetched, &result);
    TP_TRY(tp_cl_check(result, "opening the device"));
#if TP_OFFLOADS
    TP_TRY(tp_open_offloads(queue->offloads, queue->home));
#endif
    return 0;
}

static int tp_queue_share_weights(tp_queue *queue, const char *params, const char **weights) {
    tp_device *device = queue->device;
    tp_lock(&device->lock);
    int status = device->weights ? 0 : tp_upload_weights(device, params);
    tp_unlock(&device->lock);
    TP_TRY(status);
    queue->spans[TP_WEIGHTS_SPAN] =
        (tp_span){TP_DEVICE_ALIGNMENT, (size_t)tp_library.params_size, device->weights};
    *weights = (const char *)queue->spans[TP_WEIGHTS_SPAN].start;
    return 0;
}

static void tp_queue_close(tp_queue *queue) {
    if (!queue)
        return;
    if (queue->stream)
        tp_cl.finish(queue->stream);
#if TP_OFFLOADS
    tp_close_offloads(queue->offloads);
#endif
    tp_drop_sites(queue);
    if (queue->copier)
        tp_cl.drop_kernel(queue->copier);
    void *buffers[] = {queue->spans[TP_ARENA_SPAN].buffer, queue->status};
    for (int i = 0; i < 2; i++)
        if (buffers[i])
            tp_cl.drop_buffer(buffers[i]);
    void *streams[] = {queue->stream, queue->home, queue->timed_stream};
    for (int i = 0; i < 3; i++)
        if (streams[i])
            tp_cl.drop_stream(streams[i]);
    tp_release_device(queue->device);
    free(queue->groups), free(queue->sites), free(queue->cache);
    free(queue);
}

static volatile int32_t *tp_queue_fault(tp_queue *queue) { return &queue->fault; }

static size_t tp_queue_arena_size(const tp_queue *queue) { return queue->spans[TP_ARENA_SPAN].size; }

/* The arena and the fault word are the handle's, so the new stream follows the old one's work. */
static int tp_change_stream(tp_queue *queue, void *stream) {
    void *context = NULL, *id = NULL, *event = NULL;
    TP_TRY(tp_inspect_stream(stream, &context, &id));
    if (context != queue->device->context || id != queue->device->id)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the command queue is of another OpenCL context or "
                       "device than the library's; open the library with it as its stream");
    TP_CL(mark(queue->stream, 0, NULL, &event), "ordering two command queues");
    int result = tp_cl.flush(queue->stream);
    result = result ? result : tp_cl.follow(stream, 1, &event, NULL);
    result = result ? result : tp_cl.hold_stream(stream);
    tp_cl.drop_event(event);
    TP_TRY(tp_cl_check(result, "ordering two command queues"));
    tp_cl.drop_stream(queue->stream);
    queue->stream = stream;
    return 0;
}

/* The driver keeps the old one for the kernels that still need it. */
static int tp_grow_arena(tp_queue *queue, uint64_t bytes) {
    tp_span *arena = &queue->spans[TP_ARENA_SPAN];
    if (arena->buffer)
        tp_cl.drop_buffer(arena->buffer);
    *arena = (tp_span){0, 0, NULL};
    tp_forget_arguments(queue);
    TP_TRY(tp_allocate(queue->device, TP_CL_READ_WRITE, bytes, "intermediate results",
                       "use smaller inputs", &arena->buffer));
    TP_CL(write(queue->stream, arena->buffer, false, 0, sizeof tp_zeros, tp_zeros, 0, NULL, NULL),
          "preparing the arena");
    arena->size = (size_t)bytes;
    return 0;
}

static int tp_queue_begin(tp_queue *queue, void *stream, size_t bytes, bool uses_host, char **arena) {
    queue->uses_host = uses_host;
    stream = stream ? stream : queue->home;
    if (stream != queue->stream)
        TP_TRY(tp_change_stream(queue, stream));
    if (bytes > tp_queue_arena_size(queue))
        TP_TRY(tp_grow_arena(queue, bytes));
    TP_TRY(tp_lay_out(queue, &queue->spans[TP_ARENA_SPAN], 0));
    if (bytes)
        *arena = (char *)queue->spans[TP_ARENA_SPAN].start;
    return 0;
}

static void tp_stop_timing(tp_queue *queue) {
    if (queue->timed_event)
        tp_cl.drop_event(queue->timed_event);
    queue->timed_event = NULL, queue->is_timing = false;
}

static int tp_queue_end(tp_queue *queue) {
    tp_stop_timing(queue);
    /* After a failure nobody else waits for the copies, whose memory is about to be freed. */
    bool waits = queue->borrows_host;
    queue->borrows_host = false;
    if (waits)
        TP_CL(finish(queue->stream), "running kernels");
    /* A caller flushes its own streams. */
    else if (queue->made_home && queue->stream == queue->home && !queue->uses_host)
        TP_CL(flush(queue->stream), "running kernels");
    return 0;
}

static int tp_queue_upload(tp_queue *queue, char *to, const void *from, size_t bytes) {
    tp_spot place = tp_spot_of(queue, to);
    queue->borrows_host = true;
    TP_CL(write(queue->stream, place.buffer, false, place.offset, bytes, from, 0, NULL, NULL),
          "copying to the device");
    return 0;
}

static int tp_queue_start_download(tp_queue *queue, void *to, const char *from, size_t bytes) {
    tp_spot place = tp_spot_of(queue, from);
    queue->borrows_host = true;
    TP_CL(read(queue->stream, place.buffer, false, place.offset, bytes, to, 0, NULL, NULL),
          "copying from the device");
    return 0;
}

static int tp_queue_download(tp_queue *queue, void *to, const char *from, size_t bytes) {
    TP_TRY(tp_queue_start_download(queue, to, from, bytes));
    return tp_queue_wait(queue);
}

static int tp_queue_run(TP_OPTIONAL tp_queue *queue, const tp_entry *entry, tp_run *run,
                        TP_OPTIONAL bool plainly) {
    return entry->run(run);
}

#if TP_OFFLOADS
static void *tp_queue_offload_state(tp_queue *queue, int32_t offload) {
    return queue->offloads[offload];
}
#endif

static int tp_queue_refuse_capture(TP_OPTIONAL tp_queue *queue, TP_OPTIONAL const tp_entry *entry) {
    return 0;
}

static int tp_queue_start_timer(tp_queue *queue) {
    int result = 0;
    if (!queue->timed_stream)
        queue->timed_stream =
            tp_cl.make_stream(queue->device->context, queue->device->id, TP_CL_PROFILING, &result);
    TP_TRY(tp_cl_check(result, "timing a kernel"));
    TP_CL(finish(queue->stream), "running kernels");
    queue->is_timing = true, queue->timer_start = tp_now();
    return 0;
}

/* An offload leaves no event, and is timed by the host's clock. */
static int tp_queue_read_timer(tp_queue *queue, double *seconds) {
    void *event = queue->timed_event;
    TP_CL(finish(event ? queue->timed_stream : queue->stream), "running kernels");
    *seconds = tp_now() - queue->timer_start;
    if (event) {
        uint64_t start = 0, end = 0;
        TP_CL(about_event(event, TP_CL_STARTED, TP_CL_INTO(start)), "timing a kernel");
        TP_CL(about_event(event, TP_CL_ENDED, TP_CL_INTO(end)), "timing a kernel");
        *seconds = (double)(end - start) / 1e9;
    }
    tp_stop_timing(queue);
    return 0;
}

static int tp_queue_wait(tp_queue *queue) {
    if (!queue->may_have_fault) {
        TP_CL(finish(queue->stream), "running kernels");
        queue->borrows_host = false;
        return 0;
    }
    /* The stream is in order, so the read ends after all else. */
    size_t size = sizeof queue->fetched;
    TP_CL(read(queue->stream, queue->status, true, 0, size, &queue->fetched, 0, NULL, NULL),
          "running kernels");
    if (queue->fetched) {
        TP_CL(write(queue->stream, queue->status, true, 0, size, tp_zeros, 0, NULL, NULL),
              "clearing a fault");
        queue->fault = queue->fault ? queue->fault : queue->fetched;
    }
    queue->may_have_fault = queue->borrows_host = false;
    return 0;
}

TP_EXPORT void *TP_API(opencl_queue)(const tp_model *model) {
    return model ? model->queue->home : NULL;
}

TP_EXPORT const char *TP_API(opencl_device)(const tp_model *model) {
    return model ? model->queue->device->name.text : NULL;
}
