/* Run entries of the library "recipe" on raw tensors, for tests under an emulator.
 *
 * Each line of stdin is an entry's name, then a file and a shape for each of its tensors.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "recipe.h"

enum { MAX_TENSORS = 8, MAX_RANK = 8 };

static int run(recipe_model *model, const tvmpack_signature *signature) {
    DLTensor tensors[MAX_TENSORS], *pointers[MAX_TENSORS];
    int64_t shapes[MAX_TENSORS][MAX_RANK];
    size_t sizes[MAX_TENSORS];
    FILE *files[MAX_TENSORS];
    int count = signature->input_count + signature->output_count;
    for (int i = 0; i < count; i++) {
        const tvmpack_tensor_info *info = &signature->tensors[i];
        char path[256];
        if (scanf("%255s", path) != 1)
            return 1;
        sizes[i] = info->dtype.bits / 8;
        for (int axis = 0; axis < info->ndim; axis++) {
            long size;
            if (scanf("%ld", &size) != 1)
                return 1;
            sizes[i] *= (size_t)(shapes[i][axis] = size);
        }
        void *data = malloc(sizes[i] + 1);
        tensors[i] = (DLTensor){data, {kDLCPU, 0}, info->ndim, info->dtype, shapes[i], NULL, 0};
        pointers[i] = &tensors[i];
        int is_input = i < signature->input_count;
        files[i] = fopen(path, is_input ? "rb" : "wb");
        if (!files[i] || (is_input && fread(data, 1, sizes[i], files[i]) != sizes[i]))
            return 1;
    }
    int status = recipe_run(model, signature->name, pointers, count);
    for (int i = 0; i < count; i++) {
        if (i >= signature->input_count)
            fwrite(tensors[i].data, 1, sizes[i], files[i]);
        fclose(files[i]);
        free(tensors[i].data);
    }
    return status;
}

int main(void) {
    recipe_model *model;
    int status = recipe_open(NULL, NULL, &model);
    for (char name[256]; !status && scanf("%255s", name) == 1;) {
        int index = 0;
        while (strcmp(recipe_signature(index)->name, name))
            index++;
        status = run(model, recipe_signature(index));
    }
    if (status)
        fprintf(stderr, "failed: %s\n", recipe_error());
    recipe_close(model);
    return status;
}
