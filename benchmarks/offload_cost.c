/* Prints, for each turn, the nanoseconds of a direct call and of an offloaded one. */
#include <stdio.h>
#include <time.h>

#include "imp.h"
#include "offloaded.h"

enum { TURNS = 301, CALLS = 2000, COUNT = SIDE * SIDE };

static _Alignas(64) int32_t data[3][COUNT];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
    int64_t shape[] = {SIDE, SIDE};
    DLTensor t[3];
    for (int i = 0; i < 3; i++)
        t[i] = (DLTensor){data[i], {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape, NULL, 0};
    for (int i = 0; i < COUNT; i++)
        data[0][i] = i, data[1][i] = 1;
    offloaded_model *model;
    int status = offloaded_open(NULL, NULL, &model);
    for (int turn = 0; turn < TURNS && !status; turn++) {
        double start = now();
        for (int i = 0; i < CALLS; i++)
            imp_add(data[0], data[1], data[2], COUNT);
        double middle = now();
        for (int i = 0; i < CALLS; i++)
            status |= offloaded_run_model(model, &t[0], &t[1], &t[2]);
        printf("%f %f\n", (middle - start) / CALLS, (now() - middle) / CALLS);
    }
    if (status)
        fprintf(stderr, "%s\n", offloaded_error());
    return status || imp_calls() != 2L * TURNS * CALLS;
}
