/* Matrix products by cuBLAS. */

#define TP_CUBLAS_FUNCTIONS(X)                                                                  \
    X(open, cublasCreate_v2, void **)                                                           \
    X(close, cublasDestroy_v2, void *)                                                          \
    X(set_stream, cublasSetStream_v2, void *, void *)                                           \
    X(set_workspace, cublasSetWorkspace_v2, void *, void *, size_t)                             \
    X(set_math, cublasSetMathMode, void *, int)                                                 \
    X(multiply, cublasGemmStridedBatchedEx, void *, int, int, int, int, int, const void *,      \
      const void *, int, int, long long, const void *, int, int, long long, const void *,       \
      void *, int, int, long long, int, int, int)

enum { TP_CUBLAS_NO_MEMORY = 3, TP_CUBLAS_FULL_PRECISION_SUMS = 16, TP_CUBLAS_ANY_ALGORITHM = -1 };
enum { TP_CUBLAS_FLOAT32 = 68, TP_CUBLAS_FLOAT64 = 70, TP_CUBLAS_TF32 = 77 };

static struct {
    TP_CUBLAS_FUNCTIONS(TP_VENDOR_FIELD)
} tp_blas;
static const char *const tp_cublas_symbols[] = {TP_CUBLAS_FUNCTIONS(TP_VENDOR_SYMBOL) NULL};
static tp_vendor tp_cublas_vendor = {"cuBLAS", "cublas", tp_cublas_symbols, &tp_blas, false};

/* The sizes of a call, as the compiler lists them. Starts and strides are in elements. */
typedef struct {
    int64_t batches, rows, columns, depth;
    struct {
        int64_t start, batch_stride, by_depth, leading;
    } left, right;
} tp_product;

static int tp_cublas_check(int result, const char *doing) {
    if (!result)
        return 0;
    if (result == TP_CUBLAS_NO_MEMORY)
        return tp_fail(TVMPACK_NO_RESOURCES, "the GPU has no memory left for cuBLAS");
    return tp_fail(TVMPACK_BAD_DEVICE, "cuBLAS failed with status %d in %s", result, doing);
}

static int tp_open_cublas(tp_queue *queue) {
    static const char *const names[] = {"libcublas.so.13", "libcublas.so.12", "libcublas.so.11", 0};
    /* A library for a newer CUDA than the driver's cannot start. */
    int64_t first = tp_min(tp_max(13 - tp_cu_version / 1000, 0), 2);
    TP_TRY(tp_open_vendor(&tp_cublas_vendor, names + first));
    TP_TRY(tp_cublas_check(tp_blas.open(&queue->cublas), "starting"));
    return tp_cublas_check(tp_blas.set_math(queue->cublas, TP_CUBLAS_FULL_PRECISION_SUMS), "starting");
}

static void tp_close_cublas(tp_queue *queue) {
    if (queue->cublas)
        tp_blas.close(queue->cublas);
}

static int tp_cublas_type(DLDataType type) {
    return type.code == kDLBfloat ? 14 : type.bits == 16 ? 2 : type.bits == 64;
}

static int tp_multiply(tp_run *run, const tp_vendor_call *call, const tp_product *p) {
    tp_queue *queue = run->model->queue;
    const char *node = tp_gpu.nodes[call->node];
    if (p->depth == 0) {
        size_t bytes = (size_t)(p->batches * p->rows * p->columns) * call->result.bits / 8;
        return tp_cu_check(tp_cu.fill(call->tensors[2], 0, bytes, queue->stream), "clearing sums");
    }
    int64_t sizes[] = {p->batches, p->rows, p->columns, p->depth, p->left.leading, p->right.leading};
    for (int i = 0; i < 6; i++)
        if (sizes[i] > INT32_MAX)
            return tp_fail(TVMPACK_BAD_ARGUMENT, "the sizes are too large for cuBLAS in %s", node);
    int item = call->operands.bits / 8, type = tp_cublas_type(call->operands);
    int sums = item == 8 ? TP_CUBLAS_FLOAT64
                         : item == 4 && !call->exact ? TP_CUBLAS_TF32 : TP_CUBLAS_FLOAT32;
    const void *one = item == 8 ? (void *)&(double){1} : (void *)&(float){1};
    TP_TRY(tp_cublas_check(tp_blas.set_stream(queue->cublas, queue->stream), node));
    TP_TRY(tp_cublas_check(tp_blas.set_workspace(queue->cublas, run->scratch, call->scratch_size), node));
    /* Its matrices are column-major, so it computes the transpose, with the sides exchanged. */
    int result = tp_blas.multiply(
        queue->cublas, (int)p->right.by_depth, !p->left.by_depth, (int)p->columns, (int)p->rows,
        (int)p->depth, one, (char *)call->tensors[1] + p->right.start * item, type,
        (int)p->right.leading, p->right.batch_stride, (char *)call->tensors[0] + p->left.start * item,
        type, (int)p->left.leading, p->left.batch_stride, &(double){0}, call->tensors[2],
        tp_cublas_type(call->result), (int)p->columns, p->rows * p->columns, (int)p->batches, sums,
        TP_CUBLAS_ANY_ALGORITHM);
    return tp_cublas_check(result, node);
}

static int tp_launch_cublas(tp_run *run, tp_vendor_call call) {
    tp_product product;
    memcpy(&product, call.sizes, sizeof product);
    TP_TRY(tp_begin_trace(run));
    if (product.batches && product.rows && product.columns && tp_reaches_vendor(run, &call))
        TP_TRY(tp_multiply(run, &call, &product));
    return tp_end_trace(run);
}
