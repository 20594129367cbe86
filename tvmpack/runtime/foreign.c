/* What kernels compiled by TVM's own pipeline expect of its runtime. These symbols stay hidden,
 * or TVM's loader would fill them with its own. A static library gets them renamed. */

typedef struct {
    void *sync;
    int32_t count;
} tp_parallel_env;
typedef int (*tp_parallel_body)(int part, tp_parallel_env *env, void *context);

/* The run that this thread is in. Its parallel loops use that handle's pool. */
static tp_key tp_current_run;
static bool tp_current_run_made;

__attribute__((constructor)) static void tp_make_run_key(void) {
    tp_current_run_made = tp_key_make(&tp_current_run, false);
}

__attribute__((destructor)) static void tp_drop_run_key(void) {
    if (tp_current_run_made)
        tp_key_drop(tp_current_run);
}

static void *tp_alloc_workspace(int device_type, int device, uint64_t size, int code, int bits) {
    (void)device_type, (void)device, (void)code, (void)bits;
    void *memory = size <= SIZE_MAX / 2 ? tp_alloc_aligned(TP_ALIGNMENT, (size_t)size) : NULL;
    if (!memory)
        tp_fail(TVMPACK_NO_RESOURCES, "out of memory");
    return memory;
}

static int tp_free_workspace(int device_type, int device, void *memory) {
    (void)device_type, (void)device;
    tp_free_aligned(memory);
    return 0;
}

typedef struct {
    tp_parallel_body body;
    void *context;
    tp_parallel_env env;
    atomic_int failed;
    char message[256]; /* of the first failure, which may be on another thread */
} tp_parallel_job;

static void tp_do_parallel_part(void *context, int32_t part, int32_t thread) {
    (void)thread;
    tp_parallel_job *job = context;
    if (job->body(part, &job->env, job->context) && !atomic_exchange(&job->failed, 1))
        snprintf(job->message, sizeof job->message, "%.255s", tp_error());
}

static int tp_parallel_launch(tp_parallel_body body, void *context, int wanted) {
    (void)wanted;
    /* A loop inside a parallel one finds no run, and stays on its thread. */
    tp_run *run = tp_key_get(tp_current_run);
    tp_key_set(tp_current_run, NULL);
    tp_model *model = run ? run->model : NULL;
    tp_parallel_job job = {body, context, {NULL, model ? model->threads : 1}, 0, ""};
    int status = tp_run_in_parallel(model, tp_do_parallel_part, &job, job.env.count);
    tp_key_set(tp_current_run, run);
    if (job.failed)
        tp_fail(TVMPACK_BAD_ARGUMENT, "%s", job.message);
    return status || job.failed ? -1 : 0;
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

TP_SHARED int tp_launch_foreign(tp_run *run, const char *node, tp_packed kernel, DLTensor *tensors,
                                int32_t count) {
    tp_ffi_any args[TP_MAX_TENSORS], result = {0};
    for (int32_t i = 0; i < count; i++)
        args[i] = (tp_ffi_any){.type = TP_DLTENSOR_POINTER, .value.pointer = &tensors[i]};
    if (!tp_current_run_made || !tp_key_set(tp_current_run, run))
        return tp_fail(TVMPACK_NO_RESOURCES, "out of thread-local storage");
    double start = tp_begin_trace(run);
    int failed = kernel(NULL, args, count, &result);
    tp_key_set(tp_current_run, NULL);
    tp_end_trace(run, start);
    if (failed)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "%s: %s failed: %s", run->entry, node, tp_error());
    return 0;
}
