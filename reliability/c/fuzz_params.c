/* A library must refuse all params but its own, from memory at any alignment and from a file. */
#include "first.h"
#define FUZZ_CHECKED_FORMAT
#include "fuzz.h"

static void judge(int status, first_model *model, int is_right) {
    EXPECT(status == (is_right ? TVMPACK_OK : TVMPACK_BAD_PARAMS));
    EXPECT(status ? !model && strstr(first_error(), "params") : model != NULL);
    first_close(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    first_options options = {.size = sizeof options, .threads = 1};
    first_model *model;
    int is_right = is_original(bytes, size);
    int status = first_open_memory(bytes, size, &options, &model);
    judge(status, model, is_right);
    status = first_open(as_file(bytes, size), &options, &model);
    judge(status, model, is_right);
    return 0;
}
