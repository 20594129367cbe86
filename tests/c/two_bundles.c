/* Two bundles with the same entry's name in one process. Also compiled as C++. */
#ifdef DLPACK_BEFORE
#include DLPACK_BEFORE
#endif
#include "first.h"
#include "second.h"
#ifdef DLPACK_AFTER
#include DLPACK_AFTER
#endif
#include "first.h"

#include "check.h"

int main(void) {
    first_model *first;
    second_model *second;
    CHECK(!first_open(NULL, NULL, &first) && !second_open(NULL, NULL, &second));
    float x[4] = {1, 1, 1, 1}, y[4], z[4];
    int64_t shape[] = {1, 4};
    DLTensor input = floats(x, 2, shape), middle = floats(y, 2, shape), out = floats(z, 2, shape);
    CHECK(!first_run_scale(first, &input, &middle) && !second_run_scale(second, &middle, &out));
    for (int i = 0; i < 4; i++)
        CHECK(y[i] == i + 1 && z[i] == -10 * (i + 1) * (i + 1));
    CHECK(second_run_scale(second, NULL, &out) && *second_error() && !*first_error());
    first_close(first);
    CHECK(!second_run_scale(second, &input, &out) && z[3] == -40);
    second_close(second);
    return 0;
}
