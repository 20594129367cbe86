/* Convolutions by cuDNN. */

typedef struct {
    int algorithm, status;
    float time;
    size_t scratch;
    int deterministic, math, reserved[3];
} tp_cudnn_candidate;

#define TP_CUDNN_FUNCTIONS(X)                                                                    \
    X(open, cudnnCreate, void **)                                                                \
    X(close, cudnnDestroy, void *)                                                               \
    X(set_stream, cudnnSetStream, void *, void *)                                                \
    X(make_tensor, cudnnCreateTensorDescriptor, void **)                                         \
    X(set_tensor, cudnnSetTensor4dDescriptor, void *, int, int, int, int, int, int)              \
    X(drop_tensor, cudnnDestroyTensorDescriptor, void *)                                         \
    X(make_filters, cudnnCreateFilterDescriptor, void **)                                        \
    X(set_filters, cudnnSetFilter4dDescriptor, void *, int, int, int, int, int, int)             \
    X(drop_filters, cudnnDestroyFilterDescriptor, void *)                                        \
    X(make_window, cudnnCreateConvolutionDescriptor, void **)                                    \
    X(set_window, cudnnSetConvolution2dDescriptor, void *, int, int, int, int, int, int, int, int) \
    X(set_groups, cudnnSetConvolutionGroupCount, void *, int)                                    \
    X(set_math, cudnnSetConvolutionMathType, void *, int)                                        \
    X(drop_window, cudnnDestroyConvolutionDescriptor, void *)                                    \
    X(rank, cudnnGetConvolutionForwardAlgorithm_v7, void *, void *, void *, void *, void *, int, \
      int *, tp_cudnn_candidate *)                                                               \
    X(scratch, cudnnGetConvolutionForwardWorkspaceSize, void *, void *, void *, void *, void *,  \
      int, size_t *)                                                                             \
    X(convolve, cudnnConvolutionForward, void *, const void *, void *, const void *, void *,     \
      const void *, void *, int, void *, size_t, const void *, void *, void *)

enum { TP_CUDNN_FLOAT32 = 0, TP_CUDNN_FLOAT16 = 2, TP_CUDNN_BFLOAT16 = 9 };
enum { TP_CUDNN_CORRELATION = 1, TP_CUDNN_TENSOR_MATH = 1, TP_CUDNN_PLAIN_MATH = 3 };
/* Later algorithms use transforms, whose errors are larger. */
enum { TP_CUDNN_LAST_DIRECT = 3 };

static struct {
    TP_CUDNN_FUNCTIONS(TP_VENDOR_FIELD)
} tp_dnn;
static const char *const tp_cudnn_symbols[] = {TP_CUDNN_FUNCTIONS(TP_VENDOR_SYMBOL) NULL};
static tp_vendor tp_cudnn_vendor = {"cuDNN", "cudnn", tp_cudnn_symbols, &tp_dnn, false};

/* The sizes of a call, as the compiler lists them. */
typedef struct {
    int64_t batch, channels, height, width, filters, out_height, out_width, tall, wide;
    int64_t groups, channels_last, pads[2], strides[2], dilations[2];
} tp_geometry;

/* One for each node, as it was last called. */
struct tp_convolution {
    tp_geometry geometry;
    void *input, *filters, *window, *output;
    int algorithm;
};

static int tp_cudnn_check(int result, const char *doing) {
    return result ? tp_fail(TVMPACK_BAD_DEVICE, "cuDNN failed with status %d in %s", result, doing)
                  : 0;
}
#define TP_DNN(call) TP_TRY(tp_cudnn_check(tp_dnn.call, node))

static int tp_open_cudnn(tp_queue *queue) {
    static const char *const names[] = {"libcudnn.so.9", "libcudnn.so.8", 0};
    TP_TRY(tp_open_vendor(&tp_cudnn_vendor, names));
    if (!(queue->convolutions = calloc((size_t)tp_gpu.node_count, sizeof *queue->convolutions)))
        return tp_out_of_memory();
    return tp_cudnn_check(tp_dnn.open(&queue->cudnn), "starting");
}

static void tp_forget_convolution(tp_convolution *plan) {
    if (plan->input)
        tp_dnn.drop_tensor(plan->input);
    if (plan->output)
        tp_dnn.drop_tensor(plan->output);
    if (plan->filters)
        tp_dnn.drop_filters(plan->filters);
    if (plan->window)
        tp_dnn.drop_window(plan->window);
    *plan = (tp_convolution){.input = NULL};
}

static void tp_close_cudnn(tp_queue *queue) {
    for (int32_t i = 0; queue->convolutions && i < tp_gpu.node_count; i++)
        tp_forget_convolution(&queue->convolutions[i]);
    free(queue->convolutions);
    if (queue->cudnn)
        tp_dnn.close(queue->cudnn);
}

static int tp_describe_convolution(tp_convolution *plan, const tp_vendor_call *call,
                                   const tp_geometry *g) {
    const char *node = tp_gpu.nodes[call->node];
    DLDataType dtype = call->operands;
    int type = dtype.code == kDLBfloat ? TP_CUDNN_BFLOAT16
                                       : dtype.bits == 16 ? TP_CUDNN_FLOAT16 : TP_CUDNN_FLOAT32;
    int format = (int)g->channels_last, batch = (int)g->batch;
    TP_DNN(make_tensor(&plan->input));
    TP_DNN(make_tensor(&plan->output));
    TP_DNN(make_filters(&plan->filters));
    TP_DNN(make_window(&plan->window));
    TP_DNN(set_tensor(plan->input, format, type, batch, (int)g->channels, (int)g->height,
                      (int)g->width));
    TP_DNN(set_tensor(plan->output, format, type, batch, (int)g->filters, (int)g->out_height,
                      (int)g->out_width));
    TP_DNN(set_filters(plan->filters, type, format, (int)g->filters, (int)(g->channels / g->groups),
                       (int)g->tall, (int)g->wide));
    TP_DNN(set_window(plan->window, (int)g->pads[0], (int)g->pads[1], (int)g->strides[0],
                      (int)g->strides[1], (int)g->dilations[0], (int)g->dilations[1],
                      TP_CUDNN_CORRELATION, TP_CUDNN_FLOAT32));
    TP_DNN(set_groups(plan->window, (int)g->groups));
    bool plain = type == TP_CUDNN_FLOAT32 && call->exact;
    TP_DNN(set_math(plan->window, plain ? TP_CUDNN_PLAIN_MATH : TP_CUDNN_TENSOR_MATH));
    return 0;
}

static int tp_choose_algorithm(void *cudnn, tp_convolution *plan, const tp_vendor_call *call) {
    const char *node = tp_gpu.nodes[call->node];
    tp_cudnn_candidate ranked[16];
    int count = 0;
    TP_DNN(rank(cudnn, plan->input, plan->filters, plan->window, plan->output, 16, &count, ranked));
    for (int i = 0; i < count; i++) {
        size_t scratch = 0;
        plan->algorithm = ranked[i].algorithm;
        if (!ranked[i].status && plan->algorithm <= TP_CUDNN_LAST_DIRECT &&
            !tp_dnn.scratch(cudnn, plan->input, plan->filters, plan->window, plan->output,
                            plan->algorithm, &scratch) &&
            scratch <= call->scratch_size)
            return 0;
    }
    return tp_fail(TVMPACK_BAD_DEVICE, "cuDNN has no algorithm for %s; build without -libs=cudnn",
                   node);
}

static int tp_convolve(tp_run *run, const tp_vendor_call *call, const tp_geometry *geometry) {
    tp_queue *queue = run->model->queue;
    const char *node = tp_gpu.nodes[call->node];
    tp_convolution *plan = &queue->convolutions[call->node];
    TP_DNN(set_stream(queue->cudnn, queue->stream));
    if (memcmp(&plan->geometry, geometry, sizeof *geometry)) {
        tp_forget_convolution(plan);
        TP_TRY(tp_describe_convolution(plan, call, geometry));
        TP_TRY(tp_choose_algorithm(queue->cudnn, plan, call));
        plan->geometry = *geometry;
    }
    TP_DNN(convolve(queue->cudnn, &(float){1}, plan->input, call->tensors[0], plan->filters,
                    call->tensors[1], plan->window, plan->algorithm, run->scratch,
                    call->scratch_size, &(float){0}, plan->output, call->tensors[2]));
    return 0;
}

static int tp_launch_cudnn(tp_run *run, tp_vendor_call call) {
    tp_geometry geometry;
    memcpy(&geometry, call.sizes, sizeof geometry);
    TP_TRY(tp_begin_trace(run));
    if (geometry.batch && geometry.out_height && geometry.out_width && tp_reaches_vendor(run, &call))
        TP_TRY(tp_convolve(run, &call, &geometry));
    return tp_end_trace(run);
}
