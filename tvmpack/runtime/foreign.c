/* What kernels compiled by TVM's own pipeline expect of its runtime. These symbols stay hidden,
 * or TVM's loader would fill them with its own. */

typedef struct {
    void *sync;
    int32_t count;
} tp_parallel_env;
typedef int (*tp_parallel_body)(int part, tp_parallel_env *env, void *context);

/* The run that this thread is in. Its parallel loops use that handle's pool. */
static pthread_key_t tp_current_run;
static bool tp_current_run_made;

__attribute__((constructor)) static void tp_make_run_key(void) {
    tp_current_run_made = pthread_key_create(&tp_current_run, NULL) == 0;
}

__attribute__((destructor)) static void tp_drop_run_key(void) {
    if (tp_current_run_made)
        pthread_key_delete(tp_current_run);
}

static void *tp_alloc_workspace(int device_type, int device, uint64_t size, int code, int bits) {
    (void)device_type, (void)device, (void)code, (void)bits;
    void *memory;
    if (size <= SIZE_MAX / 2 && !posix_memalign(&memory, TP_ALIGNMENT, (size_t)size + 1))
        return memory;
    tp_fail(TVMPACK_NO_RESOURCES, "out of memory");
    return NULL;
}

static int tp_free_workspace(int device_type, int device, void *memory) {
    (void)device_type, (void)device;
    free(memory);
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
    tp_run *run = pthread_getspecific(tp_current_run);
    pthread_setspecific(tp_current_run, NULL);
    tp_model *model = run ? run->model : NULL;
    tp_parallel_job job = {body, context, {NULL, model ? model->threads : 1}, 0, ""};
    int status = tp_run_in_parallel(model, tp_do_parallel_part, &job, job.env.count);
    pthread_setspecific(tp_current_run, run);
    if (job.failed)
        tp_fail(TVMPACK_BAD_ARGUMENT, "%s", job.message);
    return status || job.failed ? -1 : 0;
}

void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = tp_alloc_workspace;
int (*__TVMBackendFreeWorkspace)(int, int, void *) = tp_free_workspace;
int (*__TVMBackendParallelLaunch)(tp_parallel_body, void *, int) = tp_parallel_launch;

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    tp_text message = {.length = 0};
    for (int32_t i = 0; i < count; i++)
        tp_append(&message, "%s", parts[i] ? parts[i] : "");
    tp_fail(TVMPACK_BAD_ARGUMENT, "%s: %s", kind, message.text);
}

static int tp_launch_foreign(tp_run *run, const char *node, tp_packed kernel, DLTensor *tensors,
                             int32_t count) {
    tp_ffi_any args[TP_MAX_TENSORS], result = {0};
    for (int32_t i = 0; i < count; i++)
        args[i] = (tp_ffi_any){.type = TP_DLTENSOR_POINTER, .value.pointer = &tensors[i]};
    if (!tp_current_run_made || pthread_setspecific(tp_current_run, run))
        return tp_fail(TVMPACK_NO_RESOURCES, "out of thread-local storage");
    double start = tp_begin_trace(run);
    int failed = kernel(NULL, args, count, &result);
    pthread_setspecific(tp_current_run, NULL);
    tp_end_trace(run, start);
    if (failed)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "%s: %s failed: %s", run->entry, node, tp_error());
    return 0;
}
