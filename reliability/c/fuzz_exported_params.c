/* An exported program must refuse all params but its own. */
#define FUZZ_CHECKED_FORMAT
#include "fuzz.h"
#include "support/common.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    char *params = NULL;
    int status = tp_read_params(as_file(bytes, size), &params);
    EXPECT(status == (is_original(bytes, size) ? 0 : TVMPACK_BAD_PARAMS));
    EXPECT(status ? strstr(tp_error(), "params") != NULL : !memcmp(params, bytes, size));
    tp_free_aligned(params);
    return 0;
}
