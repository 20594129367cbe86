/* Every function of the header of "first". The arguments are a test's name and the params' path. */
#define _GNU_SOURCE
#include <pthread.h>
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include "first.h"

#include "check.h"

/* Enough work for several threads. */
#define ROWS 50000

#include "float_modes.h"

static const char *params_path;

static first_model *opened(int32_t threads) {
    first_options options = {.size = sizeof options, .threads = threads};
    first_model *model;
    CHECK(!first_open(NULL, &options, &model));
    return model;
}

/* "scale" multiplies the columns by 1 to 4, and "scheduled" computes 2x + 1. */
static void check_answers(first_model *model, int64_t rows) {
    float *x = malloc(rows * 4 * sizeof *x), *y = malloc(rows * 4 * sizeof *y);
    for (int64_t i = 0; i < rows * 4; i++)
        x[i] = (float)i;
    int64_t shape[] = {rows, 4};
    DLTensor input = floats(x, 2, shape), output = floats(y, 2, shape);
    CHECK(!first_run_scale(model, &input, &output) && !first_sync(model));
    for (int64_t i = 0; i < rows * 4; i++)
        CHECK(y[i] == x[i] * (i % 4 + 1));
    CHECK(!first_run(model, "scheduled", (DLTensor *[]){&input, &output}, 2));
    for (int64_t i = 0; i < rows * 4; i++)
        CHECK(y[i] == x[i] * 2 + 1);
    free(x), free(y);
}

static void test_options(void) {
    first_model *model = opened(3);
    CHECK(first_threads(model) == 3);
    first_close(model);

    /* The options of an older header, and of a newer one. */
    first_options older = {.size = sizeof(size_t), .threads = -1};
    CHECK(!first_open(params_path, &older, &model) && first_threads(model) >= 1);
    first_close(model);
    struct {
        first_options known;
        char more[32];
    } newer = {{.size = sizeof newer, .threads = 2}, ""};
    CHECK(!first_open(params_path, &newer.known, &model) && first_threads(model) == 2);
    first_close(model);

    first_options bad = {.threads = 1};
    REFUSED(first_open(NULL, &bad, &model), TVMPACK_BAD_ARGUMENT, "options.size");
    CHECK(!model);
    bad = (first_options){.size = sizeof bad, .threads = -1};
    REFUSED(first_open(NULL, &bad, &model), TVMPACK_BAD_ARGUMENT, "threads");
    REFUSED(first_open(NULL, NULL, NULL), TVMPACK_BAD_ARGUMENT, "NULL");
    REFUSED(first_open("absent.params", NULL, &model), TVMPACK_BAD_PARAMS, "absent.params");
    REFUSED(first_open(".", NULL, &model), TVMPACK_BAD_PARAMS, "not a params file");
}

static void test_memory(void) {
    static _Alignas(64) char bytes[1 << 16];
    for (size_t offset = 0; offset < 2; offset++) {
        FILE *file = fopen(params_path, "rb");
        size_t size = fread(bytes + offset, 1, sizeof bytes - offset, file);
        fclose(file);
        first_model *model;
        CHECK(!first_open_memory(bytes + offset, size, NULL, &model));
        check_answers(model, 3);
        first_close(model);
        REFUSED(first_open_memory(bytes + offset, size - 1, NULL, &model), TVMPACK_BAD_PARAMS,
                "cut short");
        REFUSED(first_open_memory(NULL, size, NULL, &model), TVMPACK_BAD_ARGUMENT, "NULL");
    }
}

static void test_signatures(void) {
    const tvmpack_signature *any = first_signature(0), *found;
    CHECK(!strcmp(any->name, "scale_any") && !strcmp(any->function, "scale"));
    CHECK(any->input_count == 1 && any->output_count == 1);
    const tvmpack_tensor_info *x = &any->tensors[0];
    CHECK(!strcmp(x->name, "x") && x->dtype.code == kDLFloat && x->dtype.bits == 32);
    CHECK(x->ndim == 2 && x->shape[0] == -1 && x->shape[1] == 4 && !strcmp(x->sizes[0], "n"));
    CHECK(!first_signature(-1) && !first_signature(100));

    /* Neither call reads the data. */
    int64_t shape[] = {7, 4}, result[2];
    DLTensor input = floats(NULL, 2, shape), *inputs[] = {&input};
    CHECK(!first_resolve("scale", inputs, 1, &found) && found == any);
    CHECK(!first_output_shape("scale", inputs, 1, 0, result) && result[0] == 7 && result[1] == 4);
    shape[0] = 1;
    CHECK(!first_resolve("scale", inputs, 1, &found) && !strcmp(found->name, "scale_one"));
    REFUSED(first_output_shape("scale", inputs, 1, 1, result), TVMPACK_BAD_ARGUMENT, "output 1");
    REFUSED(first_output_shape("scale", inputs, 1, 0, NULL), TVMPACK_BAD_ARGUMENT, "NULL");
    REFUSED(first_resolve("scales", inputs, 1, &found), TVMPACK_BAD_ARGUMENT, "scale_any");
}

static void test_bad_arguments(void) {
    first_model *model = opened(1);
    float x[8] = {0}, y[8];
    int64_t shape[] = {2, 4}, negative[] = {-2, 4}, huge[] = {INT64_MAX, 4}, other[] = {1, 4};
    DLTensor input = floats(x, 2, shape), output = floats(y, 2, shape), bad;
    DLTensor *tensors[] = {&input, &output, &output};
#define BAD_INPUT(change, text) \
    bad = input, bad.change;    \
    REFUSED(first_run_scale_any(model, &bad, &output), TVMPACK_BAD_ARGUMENT, "input \"x\" " text)
    BAD_INPUT(data = NULL, "has no data");
    BAD_INPUT(shape = NULL, "has no valid shape");
    BAD_INPUT(ndim = -1, "has no valid shape");
    BAD_INPUT(ndim = 1, "must be float32[n, 4], but is float32[2]");
    BAD_INPUT(shape = negative, "has n = -2");
    BAD_INPUT(shape = huge, "has n = ");
    BAD_INPUT(dtype.code = 200, "must be float32");
    BAD_INPUT(dtype.lanes = 4, "must be float32");
    BAD_INPUT(device.device_type = kDLCUDA, "is not in the CPU's memory");
#if SIZE_MAX == UINT32_MAX
    /* A dense copy would take 2^32 + 16 bytes, which must not wrap around to 16. */
    int64_t beyond[] = {(1 << 28) + 1, 4}, repeated[] = {0, 1};
    bad = input, bad.shape = beyond, bad.strides = repeated;
    REFUSED(first_run_scale(model, &bad, &bad), TVMPACK_NO_RESOURCES, "out of memory");
#endif
    bad = output, bad.shape = other;
    REFUSED(first_run_scale(model, &input, &bad), TVMPACK_BAD_ARGUMENT, "output \"y\" must be");
    REFUSED(first_run_scale(model, &input, NULL), TVMPACK_BAD_ARGUMENT, "output \"y\" is NULL");
    REFUSED(first_run_scale(NULL, &input, &output), TVMPACK_BAD_ARGUMENT, "handle is NULL");
    for (int32_t count = -1; count < 4; count += 2)
        REFUSED(first_run(model, "scale", tensors, count), TVMPACK_BAD_ARGUMENT, "takes 2");
    REFUSED(first_run(model, "scale", NULL, 2), TVMPACK_BAD_ARGUMENT, "NULL");
    REFUSED(first_run(model, NULL, tensors, 2), TVMPACK_BAD_ARGUMENT, "NULL");
    REFUSED(first_sync(NULL), TVMPACK_BAD_ARGUMENT, "handle is NULL");

    /* Passing over a variant that does not fit is no failure, so the last error stays. */
    CHECK(!first_run_scale(model, &input, &output) && strstr(first_error(), "handle is NULL"));
    first_close(model);
    first_close(NULL);
    first_set_trace(NULL, NULL, NULL);
    CHECK(first_threads(NULL) == 0 && first_arena_size(NULL) == 0);
}

static void test_views(void) {
    first_model *model = opened(1);
    float x[8] = {0, 1, 2, 3, 4, 5, 6, 7}, y[8];
    int64_t shape[] = {2, 4}, backwards[] = {-4, -1}, by_column[] = {1, 2};
    DLTensor input = floats(x, 2, shape), output = floats(y, 2, shape);
    input.byte_offset = 7 * sizeof *x, input.strides = backwards, output.strides = by_column;
    CHECK(!first_run_scale(model, &input, &output));
    for (int i = 0; i < 8; i++)
        CHECK(y[i / 4 + i % 4 * 2] == (7 - i) * (i % 4 + 1));
    shape[0] = 0, input.data = output.data = NULL;
    CHECK(!first_run_scale(model, &input, &output));
    first_close(model);
}

static void count_call(void *user, int32_t call, double seconds) {
    CHECK(call == (*(int *)user)++ && seconds >= 0);
}

static void test_trace_and_arena(void) {
    first_model *model = opened(1);
    static float x[1000 * 4], y[1000 * 4];
    int64_t shape[] = {1000, 4};
    DLTensor input = floats(x, 2, shape), output = floats(y, 2, shape);
    int calls = 0;
    CHECK(first_arena_size(model) == 0);
    first_set_trace(model, count_call, &calls);
    CHECK(!first_run_in_parallel(model, &input, &output) && calls >= 2);
    size_t arena = first_arena_size(model);
    CHECK(arena >= sizeof x);
    first_set_trace(model, NULL, NULL);
    calls = 0, shape[0] = 10;
    CHECK(!first_run_in_parallel(model, &input, &output) && calls == 0);
    CHECK(first_arena_size(model) == arena);
    first_close(model);
}

static void *use_shared_and_own(void *shared) {
    CHECK(!*first_error());
    for (int i = 0; i < 3; i++) {
        first_model *own = opened(2);
        check_answers(shared, ROWS + i);
        check_answers(own, ROWS);
        CHECK(first_threads(shared) == 3 && first_arena_size(shared));
        first_close(own);
    }
    CHECK(first_sync(NULL));
    return NULL;
}

static void use_from_threads(first_model *model) {
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        CHECK(!pthread_create(&threads[i], NULL, use_shared_and_own, model));
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
}

static void test_threads(void) {
    first_model *model = opened(3);
    use_from_threads(model);
    CHECK(!*first_error());
    first_close(model);
}

#ifndef _WIN32
/* The fork may come while another thread is opening a handle, or is in a call. */
static void test_fork(void) {
    first_model *model = opened(3);
    check_answers(model, ROWS);
    pthread_t busy;
    CHECK(!pthread_create(&busy, NULL, use_shared_and_own, model));
    for (int i = 0; i < 4; i++) {
        pid_t child = fork();
        if (child == 0) {
            use_from_threads(model);
            first_close(model);
            _exit(0);
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    pthread_join(busy, NULL);
    check_answers(model, ROWS);
    first_close(model);
}
#endif

int main(int count, char **arguments) {
    CHECK(count == 3);
    params_path = arguments[2];
#define TEST(name)                    \
    if (!strcmp(arguments[1], #name)) \
    return test_##name(), 0
    TEST(options);
    TEST(memory);
    TEST(signatures);
    TEST(bad_arguments);
    TEST(views);
    TEST(trace_and_arena);
    TEST(threads);
    TEST(float_modes);
#ifndef _WIN32
    TEST(fork);
#endif
    return 2;
}
