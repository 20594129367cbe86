/* What the test programs share, in C and C++. It follows the header of the bundle "first". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
/* The call fails with this status, and its message holds this text. */
#define REFUSED(call, status, text) CHECK((call) == (status) && strstr(first_error(), text))

static inline void fail(const char *condition, int line) {
    fprintf(stderr, "line %d: %s\nlast error: %s\n", line, condition, first_error());
    exit(1);
}

static inline DLTensor floats(float *data, int32_t ndim, int64_t *shape) {
    DLTensor tensor = {data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, NULL, 0};
    return tensor;
}
