/* What kernels compiled by TVM's own pipeline expect of its runtime. These symbols stay hidden,
 * or TVM's loader would fill them with its own. A static library gets them renamed. */

typedef struct {
    void *sync;
    int32_t count;
} tp_parallel_env;
typedef int (*tp_parallel_body)(int part, tp_parallel_env *env, void *context);

/* The start of a block that a kernel has asked for. */
typedef struct tp_workspace {
    _Alignas(TP_ALIGNMENT) struct tp_workspace *older;
} tp_workspace;

/* One thread's share of a kernel. */
typedef struct {
    tp_model *model;      /* whose pool its parallel loops use; NULL inside one of them */
    tp_workspace *newest; /* of those that it holds: one that fails returns without freeing any */
    int status;           /* of its failure */
} tp_foreign_work;

static tp_local tp_current_work;

__attribute__((destructor)) static void tp_drop_work_key(void) {
    tp_drop_local(&tp_current_work, false);
}

/* Calls `body(context, number)`, which gives 0 for success. */
static int tp_do_foreign_work(tp_model *model, int (*body)(void *, int32_t), void *context,
                              int32_t number) {
    tp_foreign_work work = {model, NULL, TVMPACK_BAD_ARGUMENT};
    void *outer = tp_get_local(&tp_current_work);
    if (!tp_set_local(&tp_current_work, false, &work))
        return tp_fail(TVMPACK_NO_RESOURCES, "out of thread-local storage");
    tp_float_mode mode = tp_use_default_floats();
    bool failed = body(context, number);
    tp_restore_floats(mode);
    tp_set_local(&tp_current_work, false, outer);
    for (tp_workspace *block; (block = work.newest); tp_free_aligned(block))
        work.newest = block->older;
    return failed ? work.status : 0;
}

/* A hook finds no work once the key is dropped, at an exit while another thread is in a call. */
static void *tp_alloc_workspace(int device_type, int device, uint64_t size, int code, int bits) {
    (void)device_type, (void)device, (void)code, (void)bits;
    tp_foreign_work *work = tp_get_local(&tp_current_work);
    if (!work)
        return NULL;
    size_t bytes = sizeof(tp_workspace) + (size_t)size;
    tp_workspace *block = size <= SIZE_MAX / 2 ? tp_alloc_aligned(TP_ALIGNMENT, bytes) : NULL;
    if (!block)
        return work->status = tp_out_of_memory(), NULL;
    block->older = work->newest, work->newest = block;
    return block + 1;
}

static int tp_free_workspace(int device_type, int device, void *memory) {
    (void)device_type, (void)device;
    tp_foreign_work *work = tp_get_local(&tp_current_work);
    tp_workspace *block = (tp_workspace *)memory - 1;
    for (tp_workspace **link = work ? &work->newest : NULL; link && *link; link = &(*link)->older)
        if (*link == block) {
            *link = block->older;
            tp_free_aligned(block);
            break;
        }
    return 0;
}

typedef struct {
    tp_parallel_body body;
    void *context;
    tp_parallel_env env;
    atomic_int status;
    char message[256]; /* of the first failure, which may be on another thread */
} tp_parallel_job;

static int tp_call_parallel_body(void *context, int32_t part) {
    tp_parallel_job *job = context;
    return job->body(part, &job->env, job->context);
}

static void tp_do_parallel_part(void *context, int32_t part, TP_OPTIONAL int32_t thread) {
    tp_parallel_job *job = context;
    int status = tp_do_foreign_work(NULL, tp_call_parallel_body, job, part), none = 0;
    if (status && atomic_compare_exchange_strong(&job->status, &none, status))
        snprintf(job->message, sizeof job->message, "%.255s", tp_error());
}

static int tp_parallel_launch(tp_parallel_body body, void *context, TP_OPTIONAL int wanted) {
    tp_foreign_work *work = tp_get_local(&tp_current_work);
    if (!work)
        return -1;
    tp_parallel_job job = {body, context, {NULL, work->model ? work->model->threads : 1}, 0, ""};
    int status = tp_run_in_parallel(work->model, tp_do_parallel_part, &job, job.env.count);
    if (job.status)
        status = tp_fail(job.status, "%s", job.message);
    if (status)
        work->status = status;
    return status ? -1 : 0;
}

/* The kernels' objects define these too, as NULL, so they are filled at load. */
TP_MERGED void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = NULL;
TP_MERGED int (*__TVMBackendFreeWorkspace)(int, int, void *) = NULL;
TP_MERGED int (*__TVMBackendParallelLaunch)(tp_parallel_body, void *, int) = NULL;

__attribute__((constructor)) static void tp_fill_hooks(void) {
    __TVMBackendAllocWorkspace = tp_alloc_workspace;
    __TVMBackendFreeWorkspace = tp_free_workspace;
    __TVMBackendParallelLaunch = tp_parallel_launch;
}

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    tp_text message = {.length = 0};
    for (int32_t i = 0; i < count; i++)
        tp_append(&message, "%s", parts[i] ? parts[i] : "");
    tp_fail(TVMPACK_BAD_ARGUMENT, "%s: %s", kind, message.text);
}

typedef struct {
    tp_packed kernel;
    tp_ffi_any *args;
} tp_packed_call;

static int tp_call_packed(void *context, int32_t count) {
    tp_packed_call *call = context;
    return call->kernel(NULL, call->args, count, &(tp_ffi_any){0});
}

TP_SHARED int tp_launch_foreign(tp_run *run, const char *node, tp_packed kernel, DLTensor *tensors,
                                int32_t count) {
    tp_ffi_any args[TP_MAX_TENSORS];
    for (int32_t i = 0; i < count; i++)
        args[i] = (tp_ffi_any){.type = TP_DLTENSOR_POINTER, .value.pointer = &tensors[i]};
    double start = tp_begin_trace(run);
    tp_packed_call call = {kernel, args};
    int status = tp_do_foreign_work(run->model, tp_call_packed, &call, count);
    tp_end_trace(run, start);
    return status ? tp_fail(status, "%s: %s failed: %s", run->entry, node, tp_error()) : 0;
}
