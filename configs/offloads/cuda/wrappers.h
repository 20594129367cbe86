#ifdef __cplusplus
extern "C" {
#endif

/* out = tanh(x) + residual, by a kernel on `stream`. Returns a cudaError_t. */
int tanh_add(const float *x, const float *residual, float *out, long count, void *stream);

/* The softmax of each row, on the host. */
void host_softmax(const float *x, float *out, long rows, long columns);

#ifdef __cplusplus
}
#endif
