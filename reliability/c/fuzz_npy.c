/* The runner's reader of .npy files. What it accepts must come back the same from its writer. */
#include "fuzz_runner.h"

static void read_twice(content input) {
    call holder = {0};
    DLTensor *first = add_tensor(&holder), *second = add_tensor(&holder);
    read_npy(as_file(input.bytes, input.size), first);
    size_t bytes = (size_t)bytes_of(first);
    EXPECT(!memcmp(first->data, input.bytes + input.size - bytes, bytes));
    const char *path = as_file(NULL, 0);
    write_npy(path, first);
    read_npy(path, second);
    EXPECT(first->ndim == second->ndim && !memcmp(&first->dtype, &second->dtype, sizeof first->dtype));
    EXPECT(!memcmp(first->shape, second->shape, (size_t)first->ndim * sizeof *first->shape));
    EXPECT(!memcmp(first->data, second->data, bytes));
    if (!add_outputs(&(call){NULL, holder.tensors, 1}, "scale"))
        EXPECT(first->ndim == 2 && first->shape[1] == 4);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    run_to_end(read_twice, (content){bytes, size});
    return 0;
}
