#include "wrappers.h"

static __global__ void kernel(const float *x, const float *residual, float *out, long count) {
    long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i < count)
        out[i] = tanhf(x[i]) + residual[i];
}

int tanh_add(const float *x, const float *residual, float *out, long count, void *stream) {
    if (count > 0)
        kernel<<<(count + 255) / 256, 256, 0, (cudaStream_t)stream>>>(x, residual, out, count);
    return cudaGetLastError();
}
