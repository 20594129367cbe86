/* Open "second" with the params at the first argument, if any, and print a result or the error. */
#include <stdio.h>

#include "second.h"

int main(int count, char **arguments) {
    float x[4] = {1, 1, 1, 1}, y[4];
    int64_t shape[] = {1, 4};
    DLTensor input = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0}, output = input;
    output.data = y;
    second_model *model;
    int status = second_open(count > 1 ? arguments[1] : NULL, NULL, &model);
    if (!status)
        status = second_run_scale(model, &input, &output);
    second_close(model);
    if (status)
        printf("%s\n", second_error());
    else
        printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
    return status;
}
