/* What a GPU library's generated source uses, and the interface of a GPU driver. The source also
 * defines TP_MAX_ARGUMENTS, the most tensors or sizes of a kernel, TP_CUBLAS, TP_CUDNN and
 * TP_OPENCL. Addresses on the device are `char *`, which the host never follows. */

/* Tensors in the arena start on this. */
#define TP_DEVICE_ALIGNMENT 256
/* An arena starts with counters, by which a kernel's blocks meet. They are 0 between kernels. */
#define TP_COUNTER_BYTES 4096
#define TP_MAX_DEVICES 64

#if TP_OPENCL
typedef struct {
    const char *name, *source; /* a program of its own, after the prelude */
    int32_t threads, shared_bytes;
    bool needs_nvidia, any_group;
} tp_device_function;

typedef struct {
    int32_t function_count, node_count;
    const tp_device_function *functions;
    const char *const *nodes; /* for each call of each entry, its name in messages */
    const char *prelude;
} tp_gpu_info;
#else
typedef struct {
    const char *name;
    int32_t unit, threads, shared_bytes;
} tp_device_function;
enum { TP_COPY_FUNCTION, TP_PAD_FUNCTION, TP_PAUSE_FUNCTION };

typedef struct {
    int32_t architecture;
    bool is_source; /* the driver compiles it, for this architecture or a later one */
    const char *const *units; /* NULL for one that is for another architecture */
} tp_device_image;

typedef struct {
    int32_t function_count, unit_count, image_count, node_count;
    const tp_device_function *functions;
    const tp_device_image *images;
    const char *const *nodes; /* for each call of each entry, its name in messages */
    int32_t toolkit;          /* the version that compiled the images, as 13000 for 13.0 */
    bool replays;             /* unless the options say otherwise */
} tp_gpu_info;
#endif
TP_DECLARED const tp_gpu_info tp_gpu;

/* A batch of matrices in one of a kernel's tensors, from the innermost axis outwards. */
typedef struct {
    int32_t tensor, item;
    int64_t start;
    int64_t padded_bytes; /* unless 0, it is first copied so that its rows start on 16 bytes */
    int64_t shape[3], strides[2];
    uint32_t box[2];
} tp_view;
#define TP_MAX_VIEWS 2

typedef struct {
    int32_t function; /* -1 if the sizes are past the limits of all the kernel's functions */
    int64_t blocks, divisions;
    /* A function with views takes them last, and needs one block for each multiprocessor at most. */
    int32_t view_count;
    const tp_view *views;
} tp_grid;
#define TP_NO_GRID ((tp_grid){.function = -1})

TP_OPTIONAL static bool tp_on_16(const void *address) { return (uintptr_t)address % 16 == 0; }

/* Whether several calls may share a launch. */
TP_SHARED bool tp_may_chain(const tp_run *run);
/* Some functions are for one architecture alone, or are too large for some devices. */
TP_SHARED bool tp_gpu_has(const tp_run *run, int32_t function);
TP_SHARED int tp_gpu_launch(tp_run *run, int32_t node, tp_grid grid, void *const *tensors,
                            int32_t tensor_count, const int64_t *sizes, int32_t size_count);

/* A call of the vendor's library: two operands and a result. */
typedef struct {
    int32_t node;
    void *const *tensors;
    DLDataType operands, result;
    const int64_t *sizes;
    bool exact;
    size_t scratch_size;
} tp_vendor_call;
#if TP_CUBLAS
static int tp_launch_cublas(tp_run *run, tp_vendor_call call);
#endif
#if TP_CUDNN
static int tp_launch_cudnn(tp_run *run, tp_vendor_call call);
#endif

#if TP_OFFLOADS
TP_OPTIONAL static int tp_launch_on_device(tp_run *run, tp_region region, void *memory);
/* `bytes` has each tensor's, or TP_WEIGHT for one that the host has already. */
#define TP_WEIGHT (-1)
TP_OPTIONAL static int tp_launch_on_host(tp_run *run, tp_region region, int32_t inputs,
                                         const int64_t *bytes, int64_t memory);
#endif

/* A driver gives each handle a queue, and defines all that follows. The handle's lock is held. */
typedef struct tp_queue tp_queue;

typedef struct {
    int32_t node;
    tp_grid grid;
    void *const *tensors;
    const int64_t *sizes;
    int32_t tensor_count, size_count;
} tp_kernel_call;

/* A strided tensor, from the innermost axis outwards; as in strided.cuh and strided.cl. */
#define TP_COPY_AXES 8
typedef struct {
    int64_t shape[TP_COPY_AXES], step[TP_COPY_AXES];
    int64_t count;
    int32_t rank, item, outwards;
} tp_strides;

/* On failure `*queue` may still have to be closed. */
static int tp_queue_open(const tp_options *options, tp_queue **queue);
/* The params on the device, where all its queues share one copy. */
static int tp_queue_share_weights(tp_queue *queue, const char *params, const char **weights);
static void tp_queue_close(tp_queue *queue);
static bool tp_queue_has(tp_queue *queue, int32_t function);
static bool tp_is_device_memory(DLDevice device);
/* A word that has the kernels' fault, at the latest after `tp_queue_wait`. */
static volatile int32_t *tp_queue_fault(tp_queue *queue);
static size_t tp_queue_arena_size(const tp_queue *queue);

/* The functions below come between these two. `tp_queue_end` follows even if this one failed. */
static int tp_queue_begin(tp_queue *queue, void *stream, size_t bytes, bool uses_host, char **arena);
static int tp_queue_end(tp_queue *queue);
static int tp_queue_upload(tp_queue *queue, char *to, const void *from, size_t bytes);
static int tp_queue_download(tp_queue *queue, void *to, const char *from, size_t bytes);
/* The bytes are there after `tp_queue_wait`. */
TP_OPTIONAL static int tp_queue_start_download(tp_queue *queue, void *to, const char *from,
                                               size_t bytes);
static int tp_queue_copy(tp_queue *queue, char *dense, char *strided, tp_strides *layout);
static int tp_queue_kernel(tp_run *run, const tp_kernel_call *call);
/* Has the effect of `entry->run(run)`, which with `plainly` it must be. */
static int tp_queue_run(tp_queue *queue, const tp_entry *entry, tp_run *run, bool plainly);
/* Fails if the caller is capturing the stream. */
static int tp_queue_refuse_capture(tp_queue *queue, const tp_entry *entry);
#if TP_OFFLOADS
static void *tp_queue_offload_state(tp_queue *queue, int32_t offload);
#endif
static int tp_queue_start_timer(tp_queue *queue);
static int tp_queue_read_timer(tp_queue *queue, double *seconds);

/* Wait for the stream of the latest call. */
static int tp_queue_wait(tp_queue *queue);
