/* What kernels compiled by TVM's own pipeline expect of its runtime. These symbols stay hidden,
 * or TVM's loader would fill them with its own. TVM fixes their names, so the static libraries in
 * one program share one set, from any of them: each hook finds its library through the thread. */

typedef struct {
    void *sync;
    int32_t count;
} tp_parallel_env;
typedef int (*tp_parallel_body)(int part, tp_parallel_env *env, void *context);

/* The kernel that a thread is in. If this changes, so must the number in the names below. */
typedef struct {
    tp_model *model; /* whose pool its parallel loops use; NULL inside one of them */
    int (*launch)(tp_model *model, tp_parallel_body body, void *context);
    int (*fail)(int status, const char *format, ...);
} tp_foreign_call;

TP_MERGED tp_key tvmpack_foreign_call_1 = 0;
TP_MERGED int tvmpack_foreign_users_1 = 0;
static bool tp_foreign_ready;

static int tp_run_parallel_loop(tp_model *model, tp_parallel_body body, void *context);
static const tp_foreign_call tp_on_one_thread = {NULL, tp_run_parallel_loop, tp_fail};

/* There is none once the key is dropped, at an exit while another thread is in a call. */
static const tp_foreign_call *tp_current_call(void) {
    const tp_foreign_call *call = tp_key_get(tvmpack_foreign_call_1);
    return call ? call : &tp_on_one_thread;
}

static void *tp_alloc_workspace(int device_type, int device, uint64_t size, int code, int bits) {
    (void)device_type, (void)device, (void)code, (void)bits;
    void *memory = size <= SIZE_MAX / 2 ? tp_alloc_aligned(TP_ALIGNMENT, (size_t)size) : NULL;
    if (!memory)
        tp_current_call()->fail(TVMPACK_NO_RESOURCES, "out of memory");
    return memory;
}

static int tp_free_workspace(int device_type, int device, void *memory) {
    (void)device_type, (void)device;
    tp_free_aligned(memory);
    return 0;
}

static int tp_parallel_launch(tp_parallel_body body, void *context, int wanted) {
    (void)wanted;
    const tp_foreign_call *call = tp_current_call();
    return call->launch(call->model, body, context);
}

/* The kernels' objects define these too, as NULL, so they are filled at load. */
TP_MERGED void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = NULL;
TP_MERGED int (*__TVMBackendFreeWorkspace)(int, int, void *) = NULL;
TP_MERGED int (*__TVMBackendParallelLaunch)(tp_parallel_body, void *, int) = NULL;

#ifdef TP_STATIC
__attribute__((weak))
#endif
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    tp_text message = {.length = 0};
    for (int32_t i = 0; i < count; i++)
        tp_append(&message, "%s", parts[i] ? parts[i] : "");
    tp_current_call()->fail(TVMPACK_BAD_ARGUMENT, "%s: %s", kind, message.text);
}

__attribute__((constructor)) static void tp_fill_hooks(void) {
    __TVMBackendAllocWorkspace = tp_alloc_workspace;
    __TVMBackendFreeWorkspace = tp_free_workspace;
    __TVMBackendParallelLaunch = tp_parallel_launch;
    tp_foreign_ready = tvmpack_foreign_users_1 || tp_key_make(&tvmpack_foreign_call_1, false);
    tvmpack_foreign_users_1 += tp_foreign_ready;
}

__attribute__((destructor)) static void tp_drop_call_key(void) {
    if (tp_foreign_ready && --tvmpack_foreign_users_1 == 0)
        tp_key_drop(tvmpack_foreign_call_1);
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
    void *outer = tp_key_get(tvmpack_foreign_call_1);
    tp_key_set(tvmpack_foreign_call_1, (void *)&tp_on_one_thread);
    int failed = job->body(part, &job->env, job->context);
    tp_key_set(tvmpack_foreign_call_1, outer);
    if (failed && !atomic_exchange(&job->failed, 1))
        snprintf(job->message, sizeof job->message, "%.255s", tp_error());
}

static int tp_run_parallel_loop(tp_model *model, tp_parallel_body body, void *context) {
    tp_parallel_job job = {body, context, {NULL, model ? model->threads : 1}, 0, ""};
    int status = tp_run_in_parallel(model, tp_do_parallel_part, &job, job.env.count);
    if (job.failed)
        tp_fail(TVMPACK_BAD_ARGUMENT, "%s", job.message);
    return status || job.failed ? -1 : 0;
}

static int tp_launch_foreign(tp_run *run, const char *node, tp_packed kernel, DLTensor *tensors,
                             int32_t count) {
    tp_ffi_any args[TP_MAX_TENSORS], result = {0};
    for (int32_t i = 0; i < count; i++)
        args[i] = (tp_ffi_any){.type = TP_DLTENSOR_POINTER, .value.pointer = &tensors[i]};
    tp_foreign_call call = {run->model, tp_run_parallel_loop, tp_fail};
    if (!tp_foreign_ready || !tp_key_set(tvmpack_foreign_call_1, &call))
        return tp_fail(TVMPACK_NO_RESOURCES, "out of thread-local storage");
    double start = tp_begin_trace(run);
    int failed = kernel(NULL, args, count, &result);
    tp_key_set(tvmpack_foreign_call_1, NULL);
    tp_end_trace(run, start);
    if (failed)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "%s: %s failed: %s", run->entry, node, tp_error());
    return 0;
}
