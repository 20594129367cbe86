/* From process start to the first result: open the bundle "first", run it once, and report. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "first.h"

static DLTensor zeros(const tvmpack_tensor_info *info) {
    size_t bytes = info->dtype.bits / 8;
    for (int axis = 0; axis < info->ndim; axis++)
        bytes *= (size_t)info->shape[axis];
    void *data = memset(malloc(bytes), 0, bytes);
    return (DLTensor){data, {kDLCPU, 0}, info->ndim, info->dtype, (int64_t *)info->shape, NULL, 0};
}

int main(int count, char **arguments) {
    first_options options = {.size = sizeof options, .threads = count > 1 ? atoi(arguments[1]) : 0};
    const tvmpack_tensor_info *tensors = first_signature(0)->tensors;
    DLTensor input = zeros(&tensors[0]), output = zeros(&tensors[1]);
    first_model *model;
    if (first_open(NULL, &options, &model) || first_run_model(model, &input, &output)) {
        fprintf(stderr, "%s\n", first_error());
        return 1;
    }
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long peak_kb = 0;
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        sscanf(line, "VmHWM: %ld", &peak_kb);
    printf("%.6f %ld\n", (double)now.tv_sec + (double)now.tv_nsec * 1e-9, peak_kb * 1024);
    return 0;
}
