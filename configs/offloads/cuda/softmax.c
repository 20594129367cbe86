#include <math.h>

#include "wrappers.h"

void host_softmax(const float *x, float *out, long rows, long columns) {
    for (long row = 0; row < rows; row++, x += columns, out += columns) {
        float largest = -INFINITY, sum = 0;
        for (long i = 0; i < columns; i++)
            largest = fmaxf(largest, x[i]);
        for (long i = 0; i < columns; i++)
            sum += out[i] = expf(x[i] - largest);
        for (long i = 0; i < columns; i++)
            out[i] /= sum;
    }
}
