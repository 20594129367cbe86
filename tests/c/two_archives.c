/* Two static libraries in one program. Their entries have the same names, and both have kernels
 * that call TVM's hooks. The arguments are the paths of their params. */
#include "first.h"
#include "second.h"

#include "check.h"

int main(int argc, char **argv) {
    first_model *first;
    second_model *second;
    first_options first_settings = {.size = sizeof first_settings, .threads = 2};
    second_options second_settings = {.size = sizeof second_settings, .threads = 3};
    CHECK(argc == 3);
    CHECK(first_open(argv[2], NULL, &first) && *first_error() && !*second_error());
    CHECK(!first_open(argv[1], &first_settings, &first));
    CHECK(!second_open(argv[2], &second_settings, &second));

    static float x[400], y[400], z[400];
    int64_t shape[] = {100, 4};
    DLTensor input = floats(x, 2, shape), middle = floats(y, 2, shape), out = floats(z, 2, shape);
    for (int i = 0; i < 400; i++)
        x[i] = (float)i;
    CHECK(!first_run_scale(first, &input, &middle) && !second_run_scale(second, &middle, &out));
    for (int i = 0; i < 400; i++)
        CHECK(y[i] == 2 * i && z[i] == -20 * i);
    CHECK(!first_run_foreign(first, &input, &middle) && !second_run_foreign(second, &middle, &out));
    for (int i = 0; i < 400; i++)
        CHECK(y[i] == 2 * i + 1 && z[i] == -10 * (2 * i + 1) + 1);

    first_close(first);
    CHECK(!second_run_foreign(second, &input, &out) && z[3] == -29);
    second_close(second);
    puts("done");
    return 0;
}
