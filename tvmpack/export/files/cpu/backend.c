#define _GNU_SOURCE
#include "common.h"
#include "float_mode.h"
#include "threads.h"
#include "pool.h"

#define WORK_PER_PART 60000
/* Several, so that the others can take over from a thread that is held up. */
#define PARTS_PER_THREAD 4
#define MOST_THREADS 1024

struct tp_device {
    int level, threads;
    tp_pool *pool;
    tp_offloads *offloads;
    char *params;
    char *arena; /* each thread's scratch memory, and then the slots */
    int64_t arena_bytes, scratch_bytes;
};

int tp_open(const char *params_path, const tp_options *options, tp_device **out) {
    tp_device *device = *out = calloc(1, sizeof *device);
    if (!device)
        return tp_out_of_memory();
    TP_TRY(tp_choose_level(&device->level));
    TP_TRY(tp_read_params(params_path, &device->params));
    int wanted = options && options->threads > 0 ? options->threads : tp_allowed_cores();
    device->threads = (int)tp_min(tp_max(wanted, 1), MOST_THREADS);
    TP_TRY(tp_start_pool(device->threads, &device->pool));
    return tp_open_offloads(&device->offloads, NULL);
}

void tp_close(tp_device *device) {
    if (!device)
        return;
    tp_close_offloads(device->offloads);
    tp_stop_pool(device->pool);
    tp_free_aligned(device->params);
    tp_free_aligned(device->arena);
    free(device);
}

int tp_allocate(TP_OPTIONAL tp_device *device, int64_t bytes, tp_memory *memory) {
    char *start;
    int status = tp_allocate_on_host(bytes, &start);
    *memory = start;
    return status;
}

void tp_release(TP_OPTIONAL tp_device *device, tp_memory memory) { tp_free_aligned(memory); }

int tp_write(TP_OPTIONAL tp_device *device, tp_memory to, const void *from, int64_t bytes) {
    memcpy(to, from, (size_t)bytes);
    return 0;
}

int tp_read(TP_OPTIONAL tp_device *device, void *to, tp_memory from, int64_t bytes) {
    memcpy(to, from, (size_t)bytes);
    return 0;
}

int tp_run(tp_device *device, const tp_entry *entry, const tp_memory *tensors, int64_t *sizes) {
    return entry->run(device, tensors, sizes);
}

tp_memory tp_params(const tp_device *device) { return device->params; }
int tp_level(const tp_device *device) { return device->level; }

/* The arena only grows, so a steady run allocates nothing. */
int tp_reserve(tp_device *device, int64_t scratch_bytes, int count, const int64_t *bytes,
               tp_memory *slots) {
    device->scratch_bytes = tp_slot_bytes(scratch_bytes);
    int64_t start = tp_mul(device->scratch_bytes, device->threads);
    int64_t total = start + tp_slots_bytes(count, bytes);
    if (total > device->arena_bytes) {
        tp_free_aligned(device->arena);
        device->arena_bytes = 0;
        TP_TRY(tp_allocate_on_host(total, &device->arena));
        device->arena_bytes = total;
    }
    tp_place_slots(device->arena + start, count, bytes, slots);
    return 0;
}

typedef struct {
    const tp_device *device;
    const tp_call *call;
    tp_kernel *kernel;
    int64_t parts;
    atomic_int fault;
} job;

static void do_part(void *context, int32_t part, int32_t thread) {
    job *own = context;
    int32_t fault = 0;
    uint8_t *scratch = (uint8_t *)own->device->arena + thread * own->device->scratch_bytes;
    tp_float_mode mode = tp_use_default_floats();
    own->kernel(own->call->tensors, own->call->sizes, scratch, &fault, part, own->parts);
    tp_restore_floats(mode);
    if (fault)
        atomic_store(&own->fault, fault);
}

int tp_launch(tp_device *device, const tp_call *call, tp_kernel *kernel, int64_t work) {
    int64_t parts = tp_min(work / WORK_PER_PART, device->threads * PARTS_PER_THREAD);
    if (parts > device->threads)
        parts -= parts % device->threads;
    job whole = {device, call, kernel, device->threads > 1 ? tp_max(parts, 1) : 1, 0};
    if (whole.parts == 1)
        do_part(&whole, 0, 0);
    else
        tp_run_parts(device->pool, do_part, &whole, (int32_t)whole.parts);
    return whole.fault ? tp_report_fault(whole.fault, call->layer) : 0;
}

#ifdef TP_OFFLOADS
tp_offloads *tp_device_offloads(tp_device *device) { return device->offloads; }
#endif
