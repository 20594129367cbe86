/* The bundle "first", opened with dlopen, and calls whose answers are known. */
#include <dlfcn.h>
#include <math.h>
#include <stdbool.h>

#include "first.h"

#define FUNCTIONS(X)                                                                          \
    X(open) X(open_memory) X(close) X(error) X(run) X(signature) X(set_trace) X(set_watch)
#define FIELD(name) __typeof__(first_##name) *name;
static struct {
    FUNCTIONS(FIELD)
    int (*ffi_scale)(void *, const void *, int32_t, void *);
    void *library;
} api;

#define first_error() (api.library ? api.error() : "")
#include "check.h"

static inline void load(const char *path) {
    CHECK(api.library = dlopen(path, RTLD_NOW));
#define FIND(name) CHECK(api.name = (__typeof__(api.name))dlsym(api.library, "first_" #name));
    FUNCTIONS(FIND)
    api.ffi_scale = (__typeof__(api.ffi_scale))dlsym(api.library, "__tvm_ffi_scale");
}

static inline void unload(const char *path) {
    void *library = api.library;
    api.library = NULL;
    CHECK(!dlclose(library) && !dlopen(path, RTLD_NOW | RTLD_NOLOAD));
}

static inline bool has_entry(const char *name) {
    for (int32_t i = 0; api.signature(i); i++)
        if (!strcmp(api.signature(i)->function, name))
            return true;
    return false;
}

/* The input and the output of an entry from [rows, 4] to [rows, 4]. */
typedef struct {
    int64_t shape[2], strides[2];
    DLTensor x, y;
} matrices;

/* The input's rows are `step` elements apart. Its values follow from `seed`. */
static inline void make_matrices(matrices *made, int64_t rows, int64_t step, int seed) {
    *made = (matrices){.shape = {rows, 4}, .strides = {step, 1}};
    float *x = malloc((size_t)(rows * step) * sizeof *x), *y = calloc((size_t)rows * 4, sizeof *y);
    for (int64_t i = 0; i < rows * step; i++)
        x[i] = (float)((i + seed) % 1000);
    made->x = floats(x, 2, made->shape), made->y = floats(y, 2, made->shape);
    made->x.strides = made->strides;
}

/* It frees them, and returns `status`. Unless that is a failure, the output must be right. */
static inline int judge(const char *entry, matrices *given, int status) {
    float *x = given->x.data, *y = given->y.data;
    for (int64_t i = 0; !status && i < given->shape[0] * 4; i++) {
        float in = x[i / 4 * given->strides[0] + i % 4];
        CHECK(y[i] == (!strcmp(entry, "scale")         ? in * (float)(i % 4 + 1)
                       : !strcmp(entry, "in_parallel") ? in
                       : !strcmp(entry, "offloaded")   ? -in
                                                       : 2 * in + 1));
    }
    free(x), free(y);
    return status;
}

static inline int call(first_model *model, const char *entry, int64_t rows, int64_t step, int seed) {
    matrices m;
    make_matrices(&m, rows, step, seed);
    return judge(entry, &m, api.run(model, entry, (DLTensor *[]){&m.x, &m.y}, 2));
}

/* As tvm_ffi calls it, on a handle that the library keeps. */
static inline int call_as_tvm(int64_t rows) {
    matrices m;
    make_matrices(&m, rows, 4, 0);
    struct {
        int64_t type;
        DLTensor *tensor;
    } arguments[] = {{7, &m.x}, {7, &m.y}};
    return judge("scale", &m, api.ffi_scale(NULL, arguments, 2, NULL));
}
