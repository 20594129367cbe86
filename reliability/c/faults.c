/* One use of all of a library, in which failing.c refuses a request. The step that needed it must
 * say so, and work when it is tried again. The arguments are the library, its params, and how many
 * rows make a large call. */
#define KEEP_SYSTEM
#include "failing.h"
#include "loaded.h"

static int failures_before;
/* Then the library stays as it is, and trying again is no use. */
static bool failed_while_loading;

static bool is_failure(int status) {
    if (!status)
        return false;
    CHECK((failure_count > failures_before || failed_while_loading) && *api.error());
    /* The adapter for tvm_ffi has one status for all. */
    CHECK(status == TVMPACK_NO_RESOURCES || status == -1 || strstr(api.error(), "give the path"));
    return true;
}

#define STEP(call)                                          \
    do {                                                    \
        if (is_failure(call)) {                             \
            if (getenv("FAIL_ALL") || failed_while_loading) \
                goto end;                                   \
            CHECK(!(call));                                 \
        }                                                   \
        failures_before = failure_count;                    \
    } while (0)

static void ignore_time(void *, int32_t, double) {}
static int change_nothing(void *, const tvmpack_layer *) { return 1; }

static void *call_wrongly(void *model) {
    CHECK(api.run(model, "absent", NULL, 0) == TVMPACK_BAD_ARGUMENT);
    CHECK(strstr(api.error(), "no entry") || (failure_count && strstr(api.error(), "out of memory")));
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 4);
    static char params[1 << 16];
    FILE *file = fopen(arguments[2], "rb");
    size_t size = fread(params + 1, 1, sizeof params - 1, file);
    fclose(file);
    int64_t many = atol(arguments[3]);
    first_model *model = NULL, *second = NULL;
    first_options options = {.size = sizeof options, .threads = 3, .cuda_graph = 1};

    load(arguments[1]);
    failed_while_loading = failure_count;
    bool is_for_cpu = has_entry("scheduled");
    STEP(api.open(NULL, &options, &model));
    STEP(api.open_memory(params + 1, size, NULL, &second));
    STEP(call(model, "scale", 3, 5, 0));
    STEP(call(model, "in_parallel", 3, 4, 0));
    STEP(call(model, "in_parallel", many, 4, 0));
    STEP(call(second, "offloaded", 5, 4, 0));
    api.set_trace(second, ignore_time, NULL);
    api.set_watch(second, change_nothing, NULL);
    STEP(call(second, "in_parallel", 2, 4, 0));
    if (is_for_cpu) {
        STEP(call(model, "scheduled", many, 4, 0));
        STEP(call(model, "nested", 7, 4, 0));
        STEP(call_as_tvm(many));
    }
    call_wrongly(model);
    /* More than have their messages in the library's own memory. */
    for (int i = 0; i < 17 * is_for_cpu; i++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, call_wrongly, model) && !pthread_join(thread, NULL));
    }
end:
    api.close(model), api.close(second);
    unload(arguments[1]);
    return 0;
}
