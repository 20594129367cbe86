/* Fails the request whose number is FAIL_AT, and with FAIL_ALL every later one too. At exit it
 * prints how many requests came, which failed first, and what has not been given back. */
#define KEEP_SYSTEM
#include "failing.h"

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>

enum { BLOCKS, MAPPED_BYTES, FILES, THREADS, KEYS, DRIVERS_OBJECTS, KINDS };
static _Atomic long held[KINDS], request_count;
_Atomic int failure_count;
/* A copy, since the library may be gone at exit. */
static char failed_request[64] = "nothing";

static bool fails(const char *what) {
    long number = ++request_count, chosen = atol(getenv("FAIL_AT"));
    if (!chosen || number < chosen || (number > chosen && !getenv("FAIL_ALL")))
        return false;
    if (!failure_count++)
        strcpy(failed_request, what);
    errno = ENOMEM;
    return true;
}

__attribute__((destructor)) static void report(void) {
    const char *names[] = {"blocks", "mapped_bytes", "files", "threads", "keys", "drivers_objects"};
    printf("\nrequests=%ld failed=%s held=", request_count, failed_request);
    for (int kind = 0; kind < KINDS; kind++)
        if (held[kind])
            printf("%s:%ld,", names[kind], held[kind]);
    fflush(stdout);
}

static void *counted(int kind, void *made) { return held[kind] += made != NULL, made; }
static int counted_status(int kind, int error) { return held[kind] += !error, error; }

void *failing_malloc(size_t size) { return counted(BLOCKS, fails("malloc") ? NULL : malloc(size)); }
void *failing_calloc(size_t count, size_t size) {
    return counted(BLOCKS, fails("calloc") ? NULL : calloc(count, size));
}
void *failing_realloc(void *block, size_t size) {
    return fails("realloc") ? NULL : (held[BLOCKS] += !block, realloc(block, size));
}
int failing_posix_memalign(void **block, size_t alignment, size_t size) {
    return counted_status(BLOCKS,
                          fails("posix_memalign") ? ENOMEM : posix_memalign(block, alignment, size));
}
char *failing_strdup(const char *text) {
    return counted(BLOCKS, fails("strdup") ? NULL : strdup(text));
}
char *failing_realpath(const char *path, char *room) {
    return counted(BLOCKS, fails("realpath") ? NULL : realpath(path, room));
}
void failing_free(void *block) { held[BLOCKS] -= block != NULL, free(block); }

void *failing_mmap(void *place, size_t size, int access, int flags, int file, off_t offset) {
    void *pages = fails("mmap") ? MAP_FAILED : mmap(place, size, access, flags, file, offset);
    return held[MAPPED_BYTES] += pages == MAP_FAILED ? 0 : size, pages;
}
int failing_munmap(void *pages, size_t size) { return held[MAPPED_BYTES] -= size, munmap(pages, size); }

int failing_open(const char *path, int flags, ...) {
    int file = fails("open") ? -1 : open(path, flags, 0666);
    return held[FILES] += file >= 0, file;
}
int failing_close(int file) { return held[FILES]--, close(file); }
FILE *failing_fopen(const char *path, const char *mode) {
    return counted(FILES, fails("fopen") ? NULL : fopen(path, mode));
}
int failing_fclose(FILE *file) { return held[FILES]--, fclose(file); }

int failing_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*body)(void *),
                           void *argument) {
    return counted_status(
        THREADS, fails("pthread_create") ? EAGAIN : pthread_create(thread, how, body, argument));
}
int failing_pthread_join(pthread_t thread, void **result) {
    return held[THREADS]--, pthread_join(thread, result);
}
int failing_pthread_key_create(pthread_key_t *key, void (*drop)(void *)) {
    return counted_status(KEYS, fails("pthread_key_create") ? EAGAIN : pthread_key_create(key, drop));
}
int failing_pthread_key_delete(pthread_key_t key) { return held[KEYS]--, pthread_key_delete(key); }
__typeof__(failing_register_atfork) __register_atfork;
int failing_register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void),
                            void *owner) {
    return fails("pthread_atfork") ? ENOMEM : __register_atfork(before, in_parent, in_child, owner);
}
/* Only a thread's first value needs memory. */
int failing_pthread_setspecific(pthread_key_t key, const void *value) {
    bool is_first = value && !pthread_getspecific(key);
    return is_first && fails("pthread_setspecific") ? ENOMEM : pthread_setspecific(key, value);
}

/* The drivers' functions that make or drop an object. All take seven words at most. */
#define WORDS intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, intptr_t g
#define FORWARD(name) real_##name(a, b, c, d, e, f, g)
enum { CUDA_NO_MEMORY = 2, OPENCL_NO_MEMORY = -6 };
#define CUDA_MAKES(name, _) counted_status(DRIVERS_OBJECTS, fails(#name) ? CUDA_NO_MEMORY : FORWARD(name))
#define OPENCL_MAKES(name, status)                                       \
    (fails(#name) ? (status && (*(int *)status = OPENCL_NO_MEMORY)) * 0 \
                  : (intptr_t)counted(DRIVERS_OBJECTS, (void *)FORWARD(name)))
#define HOLDS(name, _) counted_status(DRIVERS_OBJECTS, FORWARD(name))
#define DROPS(name, _) (held[DRIVERS_OBJECTS]--, FORWARD(name))
#define DRIVERS_FUNCTIONS(X)                                                                      \
    X(CUDA_MAKES, cuDevicePrimaryCtxRetain, ) X(DROPS, cuDevicePrimaryCtxRelease_v2, )            \
    X(CUDA_MAKES, cuModuleLoadData, ) X(DROPS, cuModuleUnload, )                                  \
    X(CUDA_MAKES, cuMemAlloc_v2, ) X(DROPS, cuMemFree_v2, ) X(DROPS, cuMemFreeAsync, )            \
    X(CUDA_MAKES, cuMemHostAlloc, ) X(DROPS, cuMemFreeHost, )                                     \
    X(CUDA_MAKES, cuStreamCreate, ) X(DROPS, cuStreamDestroy_v2, )                                \
    X(CUDA_MAKES, cuEventCreate, ) X(DROPS, cuEventDestroy_v2, )                                  \
    X(CUDA_MAKES, cuGraphInstantiateWithFlags, ) X(DROPS, cuGraphExecDestroy, )                   \
    X(HOLDS, cuStreamEndCapture, ) X(DROPS, cuGraphDestroy, )                                     \
    X(OPENCL_MAKES, clCreateContext, f) X(DROPS, clReleaseContext, )                              \
    X(OPENCL_MAKES, clCreateCommandQueue, d) X(HOLDS, clRetainCommandQueue, )                     \
    X(DROPS, clReleaseCommandQueue, ) X(OPENCL_MAKES, clCreateBuffer, e)                          \
    X(DROPS, clReleaseMemObject, ) X(OPENCL_MAKES, clCreateProgramWithSource, e)                  \
    X(OPENCL_MAKES, clCreateProgramWithBinary, g) X(DROPS, clReleaseProgram, )                    \
    X(OPENCL_MAKES, clCreateKernel, c) X(DROPS, clReleaseKernel, )

#define DEFINE(KIND, name, status)         \
    static intptr_t (*real_##name)(WORDS); \
    static intptr_t failing_##name(WORDS) { return KIND(name, status); }
DRIVERS_FUNCTIONS(DEFINE)

void *failing_dlsym(void *library, const char *symbol) {
    void *found = dlsym(library, symbol);
#define REPLACE(KIND, name, status)        \
    if (found && !strcmp(symbol, #name)) \
        return real_##name = (intptr_t(*)(WORDS))found, (void *)failing_##name;
    DRIVERS_FUNCTIONS(REPLACE)
    return found;
}
