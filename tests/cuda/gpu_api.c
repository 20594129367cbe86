/* Opens the GPU bundle "model" twice over, and runs y = x @ w on it many times. It prints the last
 * result, or each failure's status and message. */
#include <stdio.h>

#include "model.h"

static int run(model_model *model) {
    float x[3][2] = {{1, 2}, {3, 4}, {5, 6}}, y[3][2];
    for (int call = 0; call < 90; call++) {
        int64_t shape[] = {1 + call % 3, 2};
        DLTensor in = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0}, out = in;
        out.data = y;
        DLTensor *tensors[] = {&in, &out};
        int status = call % 2 ? model_run(model, "dense", tensors, 2)
                              : model_enqueue(model, "dense", tensors, 2, NULL);
        if (status)
            return status;
    }
    printf("%g %g\n", y[2][0], y[2][1]);
    return model_sync(model);
}

int main(int count, char **arguments) {
    for (int turn = 0; turn < 2 && count == 2; turn++) {
        model_options options = {.size = sizeof options, .cuda_graph = turn ? 1 : -1};
        model_model *model;
        int status = model_open(arguments[1], &options, &model);
        if (status && model)
            return 1;
        if (status || (status = run(model)))
            printf("%d: %s\n", status, model_error());
        model_close(model);
    }
    return 0;
}
