/* A handle: its threads and its arena, and launching a kernel on them. */

/* Below this many operations for each, more threads cost more than they save. */
#define TP_WORK_PER_PART 60000
/* Parts for each thread, so that one which is held up delays the rest by little. */
#define TP_PARTS_PER_THREAD 4
#define TP_HUGE_PAGE ((size_t)2 << 20)

struct TP_API(model) {
    tp_mutex lock;
    atomic_uint generation;
    tp_params *params;
    int32_t level;
    int32_t threads;
    bool threads_chosen;
    tp_pool *pool;
    void *mapping;
    size_t mapping_size;
    char *arena;
    atomic_size_t arena_size;
    char *scratch;
    size_t scratch_size; /* for each thread */
    tvmpack_trace trace;
    void *trace_user;
    tvmpack_watch watch;
    void *watch_user;
#if TP_OFFLOADS
    void *offloads[TP_OFFLOADS];
#endif
};

/* Threads do not survive a fork, so the child forgets them, and whatever lock they held. */
static void tp_notice_fork(tp_model *model) {
    if (model->generation == tp_generation)
        return;
    tp_lock(&tp_shared_lock);
    if (model->generation != tp_generation) {
        tp_mutex_init(&model->lock);
        tp_free_aligned(model->pool);
        model->pool = NULL;
        if (!model->threads_chosen)
            model->threads = tp_default_threads();
        model->generation = tp_generation;
    }
    tp_unlock(&tp_shared_lock);
}

static void tp_free_arena(tp_model *model) {
    /* Forgotten first, in case another thread forks meanwhile. */
    void *mapping = model->mapping;
    model->arena_size = 0;
    model->mapping = model->arena = NULL;
    if (mapping)
        tp_free_pages(mapping, model->mapping_size);
}

static void tp_close(tp_model *model) {
    if (!model)
        return;
    tp_notice_fork(model);
#if TP_OFFLOADS
    tp_close_offloads(model->offloads);
#endif
    tp_stop_pool(model->pool);
    tp_free_arena(model);
    tp_release_params(model->params);
    tp_mutex_destroy(&model->lock);
    free(model);
}

/* A handle that has no params yet. */
static int tp_create(const tp_options *given, tp_model **out) {
    tp_options options;
    TP_TRY(tp_read_options(given, out, &options));
    int32_t level;
    TP_TRY(tp_choose_level(&level));
    tp_model *model = *out = calloc(1, sizeof *model);
    if (!model)
        return tp_out_of_memory();
    tp_mutex_init(&model->lock);
    model->generation = tp_generation;
    model->level = level;
    model->threads_chosen = options.threads > 0;
    model->threads = model->threads_chosen ? options.threads : tp_default_threads();
#if TP_OFFLOADS
    int status = tp_open_offloads(model->offloads, NULL);
    if (status) {
        tp_close(model);
        *out = NULL;
        return status;
    }
#endif
    return 0;
}

/* Takes `params` over. */
static int tp_use_params(tp_model *model, tp_params *params) {
    model->params = params;
    return 0;
}

TP_OPTIONAL static bool tp_has_params(const tp_model *model) { return model->params != NULL; }

static int64_t tp_aligned(int64_t size) {
    return (tp_max(size, 0) + TP_ALIGNMENT - 1) / TP_ALIGNMENT * TP_ALIGNMENT;
}

/* Make room for a run. The arena only grows, so a steady run allocates nothing. */
static int tp_reserve(tp_run *run, const int64_t *slots, int32_t slot_count, int64_t scratch) {
    tp_model *model = run->model;
    int64_t tensors = 0;
    for (int32_t i = 0; i < slot_count; i++)
        tensors = tp_min(tensors + tp_aligned(slots[i]), TP_HUGE);
    int64_t wanted = tensors + tp_mul(tp_aligned(scratch), model->threads) + TP_ALIGNMENT;
    if ((uint64_t)wanted > model->arena_size) {
        tp_free_arena(model);
        /* Huge pages save page faults in the first run, and TLB misses in every one. */
        size_t page = (uint64_t)wanted >= TP_HUGE_PAGE / 2 ? TP_HUGE_PAGE : TP_ALIGNMENT;
        uint64_t size = ((uint64_t)wanted + page - 1) / page * page;
        bool possible = wanted < TP_HUGE && size <= SIZE_MAX / 2;
        void *mapping = possible ? tp_alloc_pages((size_t)size + page) : NULL;
        if (!mapping)
            return tp_fail(TVMPACK_NO_RESOURCES,
                           "%s: out of memory for %" PRId64 " bytes of intermediate results",
                           run->entry, wanted);
        model->mapping = mapping, model->mapping_size = (size_t)size + page;
        model->arena = (char *)mapping + -(uintptr_t)mapping % page;
        model->arena_size = (size_t)size;
        if (page == TP_HUGE_PAGE)
            tp_prefer_huge_pages(model->arena, model->arena_size);
    }
    char *next = model->arena;
    for (int32_t i = 0; i < slot_count; next += tp_aligned(slots[i++]))
        run->slots[i] = next;
    model->scratch = next;
    model->scratch_size = (size_t)tp_aligned(scratch);
    return 0;
}

static int tp_run_in_parallel(tp_model *model, tp_task task, void *context, int32_t parts) {
    if (parts == 1) {
        task(context, 0, 0);
        return 0;
    }
    if (!model->pool)
        TP_TRY(tp_start_pool(model->threads, &model->pool));
    tp_run_parts(model->pool, task, context, parts);
    return 0;
}

typedef struct {
    const tp_model *model;
    tp_kernel kernel;
    void *const *tensors;
    const int64_t *sizes;
    int32_t parts;
    atomic_int fault;
} tp_job;

static void tp_do_part(void *context, int32_t part, int32_t thread) {
    tp_job *job = context;
    int32_t fault = 0;
    char *scratch = job->model->scratch + (size_t)thread * job->model->scratch_size;
    tp_float_mode mode = tp_use_default_floats();
    job->kernel(job->tensors, job->sizes, scratch, &fault, part, job->parts);
    tp_restore_floats(mode);
    if (fault)
        atomic_store(&job->fault, fault);
}

static double tp_begin_trace(const tp_run *run) { return run->model->trace ? tp_now() : 0; }

static void tp_end_trace(tp_run *run, double start) {
    if (run->model->trace)
        run->model->trace(run->model->trace_user, run->calls_done, tp_now() - start);
    run->calls_done++;
}

TP_SHARED int tp_launch(tp_run *run, const char *node, tp_kernel kernel, void *const *tensors,
                        const int64_t *sizes, int64_t work) {
    tp_model *model = run->model;
    double start = tp_begin_trace(run);
    int64_t parts = tp_min(work / TP_WORK_PER_PART, model->threads * TP_PARTS_PER_THREAD);
    if (parts > model->threads)
        parts -= parts % model->threads;
    if (model->threads == 1 || parts < 1)
        parts = 1;
    tp_job job = {model, kernel, tensors, sizes, (int32_t)parts, 0};
    TP_TRY(tp_run_in_parallel(model, tp_do_part, &job, job.parts));
    tp_end_trace(run, start);
    if (!job.fault)
        return 0;
    return tp_fail(TVMPACK_BAD_ARGUMENT, "%s: %s in %s; check the inputs' values", run->entry,
                   tp_fault_text(job.fault), node);
}

#if TP_OFFLOADS
TP_INLINE int tp_launch_region(tp_run *run, tp_region region, void *memory) {
    double start = tp_begin_trace(run);
    void *state = run->model->offloads[region.offload];
    tp_offload_call call = {state, region.tensors, region.sizes, memory, NULL, 0, NULL};
    tp_region_places places = {region.tensors, memory, true};
    int status = tp_call_region(run, region.function, call, places);
    tp_end_trace(run, start);
    return status;
}
#endif
