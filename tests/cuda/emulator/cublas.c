/* A mock of cuBLAS for float32, whose products are work on the mock driver's streams. */
#include <stdlib.h>

#include "mock.h"

enum { FLOAT32 = 0 };

typedef struct {
    void *stream;
} handle;

typedef struct {
    const float *data;
    long long line, depth, batch; /* strides */
} operand;

typedef struct {
    operand a, b;
    float *c;
    long long leading, stride;
    int m, n, k, batches;
} product;

int cublasCreate_v2(handle **made) {
    ENTER;
    *made = calloc(1, sizeof **made), mock.objects++;
    return 0;
}

int cublasDestroy_v2(handle *own) {
    ENTER;
    free(own), mock.objects--;
    return 0;
}

int cublasSetStream_v2(handle *own, void *stream) {
    ENTER;
    own->stream = stream;
    return 0;
}

int cublasSetWorkspace_v2(handle *own, void *memory, size_t bytes) {
    ENTER;
    REQUIRE(own && bytes && (uintptr_t)memory % 256 == 0, INVALID_VALUE);
    return 0;
}

int cublasSetMathMode(handle *own, int mode) {
    ENTER;
    REQUIRE(own && mode >= 0, INVALID_VALUE);
    return 0;
}

static float at(operand side, int batch, int line, int k) {
    return side.data[batch * side.batch + line * side.line + k * side.depth];
}

static void multiply(void *data) {
    product *p = data;
    for (int batch = 0; batch < p->batches; batch++)
        for (int j = 0; j < p->n; j++)
            for (int i = 0; i < p->m; i++) {
                double sum = 0;
                for (int k = 0; k < p->k; k++)
                    sum += (double)at(p->a, batch, i, k) * at(p->b, batch, j, k);
                p->c[batch * p->stride + j * p->leading + i] = (float)sum;
            }
}

int cublasGemmStridedBatchedEx(handle *own, int turn_a, int turn_b, int m, int n, int k,
                               const float *alpha, const float *a, int a_type, int lda,
                               long long a_stride, const float *b, int b_type, int ldb,
                               long long b_stride, const float *beta, float *c, int c_type, int ldc,
                               long long c_stride, int batches) {
    ENTER;
    REQUIRE(a_type == FLOAT32 && b_type == FLOAT32 && c_type == FLOAT32, NOT_SUPPORTED);
    REQUIRE(*alpha == 1 && *beta == 0, NOT_SUPPORTED);
    REQUIRE(lda >= (turn_a ? k : m) && ldb >= (turn_b ? n : k) && ldc >= m, INVALID_VALUE);
    operand left = {a, turn_a ? lda : 1, turn_a ? 1 : lda, a_stride};
    operand right = {b, turn_b ? 1 : ldb, turn_b ? ldb : 1, b_stride};
    product p = {left, right, c, ldc, c_stride, m, n, k, batches};
    return mock_enqueue(own->stream, mock_work(multiply, &p, sizeof p));
}
