/* A handle on a GPU, and launching a kernel with it. */

struct TP_API(model) {
    tp_mutex lock;
    unsigned generation;
    const char *weights;
    tp_params *params; /* kept only for offloads, whose host code may read weights */
    tp_queue *queue;
    int32_t device;
    void *stream;
    volatile int32_t *fault; /* 0, or a node's number times 4 plus a `tp_fault` */
#if TP_OFFLOADS
    char *host_memory; /* for regions that run on the host */
    size_t host_size;
#endif
    int32_t threads;
    atomic_size_t arena_size;
    tvmpack_trace trace;
    void *trace_user;
    tvmpack_watch watch;
    void *watch_user;
};

/* A child must not wait for a lock that its parent held. It cannot use the handle either way. */
static void tp_notice_fork(tp_model *model) {
    if (model->generation != tp_generation)
        tp_mutex_init(&model->lock);
}

static int tp_forked(void) {
    return tp_fail(TVMPACK_BAD_DEVICE, "a GPU cannot be used after a fork; start the process "
                                       "afresh, as multiprocessing's \"spawn\" does");
}

static int tp_check_handle(const tp_model *model) {
    if (!model)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the handle is NULL");
    return model->generation == tp_generation ? 0 : tp_forked();
}

static void tp_close(tp_model *model) {
    if (!model)
        return;
    if (model->generation == tp_generation) {
        tp_queue_close(model->queue);
        tp_mutex_destroy(&model->lock);
    }
#if TP_OFFLOADS
    tp_free_aligned(model->host_memory);
#endif
    tp_release_params(model->params);
    free(model);
}

/* A handle that has no params yet. */
static int tp_create(const tp_options *given, tp_model **out) {
    tp_options options;
    TP_TRY(tp_read_options(given, out, &options));
    tp_queue *queue = NULL;
    int status = tp_queue_open(&options, &queue);
    tp_model *model = *out = status ? NULL : calloc(1, sizeof *model);
    if (!model) {
        tp_queue_close(queue);
        return status ? status : tp_out_of_memory();
    }
    tp_mutex_init(&model->lock);
    model->generation = tp_generation;
    model->queue = queue, model->device = options.device, model->stream = options.stream;
    model->threads = 1;
    model->fault = tp_queue_fault(queue);
    return 0;
}

/* Takes `params` over. */
static int tp_use_params(tp_model *model, tp_params *params) {
    int status = tp_queue_share_weights(model->queue, params->bytes, &model->weights);
    if (TP_OFFLOADS && !status)
        model->params = params;
    else
        tp_release_params(params);
    return status;
}

TP_OPTIONAL static bool tp_has_params(const tp_model *model) { return model->weights != NULL; }

static int tp_report_fault(tp_model *model, const char *when) {
    int32_t fault = *model->fault;
    if (!fault)
        return 0;
    *model->fault = 0;
    return tp_fail(TVMPACK_BAD_ARGUMENT, "%s%s in %s; check the inputs' values", when,
                   tp_fault_text(fault % 4), tp_gpu.nodes[fault / 4]);
}

static int tp_sync(tp_model *model) {
    TP_TRY(tp_check_handle(model));
    tp_lock(&model->lock);
    int status = tp_queue_wait(model->queue);
    if (!status)
        status = tp_report_fault(model, "");
    tp_unlock(&model->lock);
    return status;
}

static int tp_begin_trace(const tp_run *run) {
    return run->model->trace ? tp_queue_start_timer(run->model->queue) : 0;
}

static int tp_end_trace(tp_run *run) {
    tp_model *model = run->model;
    double seconds = 0;
    if (model->trace) {
        TP_TRY(tp_queue_read_timer(model->queue, &seconds));
        model->trace(model->trace_user, run->calls_done, seconds);
    }
    run->calls_done++;
    return 0;
}

/* A chain needs the arena's counters, and shows neither its stages' times nor their results. */
TP_SHARED bool tp_may_chain(const tp_run *run) {
    return run->arena && !run->model->trace && !run->model->watch;
}

TP_SHARED bool tp_gpu_has(const tp_run *run, int32_t function) {
    return tp_queue_has(run->model->queue, function);
}

TP_SHARED int tp_gpu_launch(tp_run *run, int32_t node, tp_grid grid, void *const *tensors,
                            int32_t tensor_count, const int64_t *sizes, int32_t size_count) {
    if (grid.function < 0 || grid.blocks > INT32_MAX)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the sizes are too large for the GPU's kernel of %s",
                       tp_gpu.nodes[node]);
    TP_TRY(tp_begin_trace(run));
    tp_kernel_call call = {node, grid, tensors, sizes, tensor_count, size_count};
    TP_TRY(tp_queue_kernel(run, &call));
    return tp_end_trace(run);
}
