/* A mock of NVIDIA's driver, with two GPUs. Work waits in its stream until something needs it, and
 * only work on a GPU can touch that GPU's memory. */
#include <stdint.h>

#include "device.h"

enum { MOCK_DEVICES = 2 };
enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, NO_BINARY = 209, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
    NOT_SUPPORTED = 801, NOT_IN_CAPTURE = 900,
};

/* cuda_emulator.py has the same fields. */
typedef struct {
    /* Switches. */
    int64_t version, devices, architectures[MOCK_DEVICES], memory_limit;
    int64_t fail_after, failure; /* the call that counts it down to 0 gives this error */
    /* What is alive. */
    int64_t bytes, allocations, objects, contexts, replays;
    /* What has happened. `refusals` are calls that the real driver would refuse too. */
    int64_t calls, refusals, waits, launches, early_launches, captures, graph_launches, updates;
    int64_t kernels_run[MOCK_DEVICES], allocated, loaded_architecture, loaded_ptx;
    char failing[64]; /* a function that always gives `failure` */
} mock_state;
extern mock_state mock;

/* Every function of the driver starts with one of these. */
int mock_enter(const char *function, bool needs_context);
void mock_leave(int *unused);
#define ENTER_WITH(needs_context)                                                           \
    __attribute__((cleanup(mock_leave))) int entered = mock_enter(__func__, needs_context); \
    if (entered)                                                                            \
    return entered
#define ENTER ENTER_WITH(true)
#define REQUIRE(condition, error) \
    if (!(condition))             \
    return mock_refuse(error, __func__, #condition)
int mock_refuse(int error, const char *function, const char *condition);
int mock_device(void);
int mock_most_shared(int device);

/* memory.c */
int mock_allocate(char **memory, size_t bytes, size_t alignment);
void mock_release(char *memory);
void mock_open_memory(int device, bool open);

/* streams.c. Work is a function and a flat copy of its data. */
typedef struct work {
    struct work *next, *origin;
    void (*run)(void *data);
    size_t size;
    _Alignas(16) char data[];
} work;
work *mock_work(void (*run)(void *), const void *data, size_t size);
int mock_enqueue(void *stream, work *item);
void mock_finish_device(int device);

typedef struct {
    work *first, *last;
    char *owned[8]; /* allocated within the capture */
    int owned_count, unreleased;
} graph;
/* What the stream is capturing into, or NULL. */
graph **mock_capture(void *stream);

/* kernels.c */
typedef struct {
    struct function *function;
    dim3 grid, block;
    unsigned shared_bytes;
    void **arguments, **extra;
} launch;
int mock_kernel_work(const launch *given, work **item);

/* graphs.c. Whether a capture forbids this thread to allocate or wait. */
bool mock_capture_forbids(void);
