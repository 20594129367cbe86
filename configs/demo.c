/* Classify a grey image with the bundle of demo.yaml. From this folder:
 *
 *   tvmpack build demo.yaml
 *   cc demo.c -Idist/demo/native -Ldist/demo/native -ldemo -o dist/classify
 *   LD_LIBRARY_PATH=dist/demo/native dist/classify
 */
#include <stdio.h>

#include "demo.h"

static float pixels[3 * 32 * 32], scores[10];

static DLTensor floats(float *data, int32_t ndim, int64_t *shape) {
    DLTensor tensor = {data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, NULL, 0};
    return tensor;
}

int main(void) {
    for (size_t i = 0; i < sizeof pixels / sizeof *pixels; i++)
        pixels[i] = 0.5f;
    int64_t image_shape[] = {1, 3, 32, 32}, scores_shape[] = {1, 10};
    DLTensor image = floats(pixels, 4, image_shape), output = floats(scores, 2, scores_shape);

    /* The params beside the library, and the default options. */
    demo_model *model;
    int status = demo_open(NULL, NULL, &model);
    if (!status)
        status = demo_run_classify(model, &image, &output);
    demo_close(model);
    if (status) {
        fprintf(stderr, "%s\n", demo_error());
        return 1;
    }
    for (int i = 0; i < 10; i++)
        printf("class %d: %.6f\n", i, scores[i]);
    return 0;
}
