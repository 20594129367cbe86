/* Run an entry on a GPU. Tensors that kernels cannot use in place (on the host, strided, or an
 * output that overlaps an input) are staged in the arena. */

typedef struct {
    const tp_binding *binding;
    DLTensor *const *tensors;
    int32_t count;
    bool uses_host;
    tp_extent extents[TP_MAX_TENSORS];
    int64_t staged[TP_MAX_TENSORS]; /* the offset in the arena; 0 for one that is used in place */
    char *copies[TP_MAX_TENSORS];   /* dense, for those on the host that are not */
} tp_staging;

#if TP_OPENCL
/* Replaces the tensors by the queue's copies, which have addresses in place of buffers. */
static int tp_queue_admit(tp_queue *queue, const tp_binding *binding, DLTensor *const **tensors,
                          int32_t count);
#endif

static int64_t tp_device_aligned(int64_t size) {
    return (tp_max(size, 0) + TP_DEVICE_ALIGNMENT - 1) / TP_DEVICE_ALIGNMENT * TP_DEVICE_ALIGNMENT;
}

static int tp_check_device(const tp_model *model, const tp_staging *staging, int32_t position) {
    DLDevice device = staging->tensors[position]->device;
    /* OpenCL's driver goes by a buffer's context. */
    if (TP_OPENCL || tp_on_host(device) || device.device_id == model->device)
        return 0;
    tp_text problem = {.length = 0};
    tp_append(&problem, "is on GPU %d, but the library was opened for GPU %d", (int)device.device_id,
              (int)model->device);
    return tp_bad_argument(staging->binding, position, problem.text);
}

/* Adds the room that staged tensors need to `*size`. */
static int tp_plan_staging(const tp_model *model, tp_staging *staging, int64_t *size) {
    for (int32_t i = 0; i < staging->count; i++) {
        bool in_place, on_host = tp_on_host(staging->tensors[i]->device);
        TP_TRY(tp_check_device(model, staging, i));
        TP_TRY(tp_locate(staging->binding, staging->tensors, i, staging->extents, &in_place));
        const tp_extent *extent = &staging->extents[i];
        if (!extent->bytes || (in_place && !on_host))
            continue;
        staging->uses_host |= on_host;
        staging->staged[i] = *size;
        *size = tp_min(*size + tp_device_aligned(extent->bytes), TP_HUGE);
        if (on_host && !extent->dense)
            TP_TRY(tp_alloc_copy(staging->binding, i, extent, &staging->copies[i]));
    }
    return 0;
}

static int tp_copy_on_device(tp_queue *queue, const tp_staging *staging, int32_t position,
                             char *dense, bool out) {
    const DLTensor *tensor = staging->tensors[position];
    tp_strides layout = {.count = 1, .item = tensor->dtype.bits / 8, .outwards = out};
    for (int32_t axis = tensor->ndim - 1; axis >= 0; layout.count *= tensor->shape[axis--]) {
        int64_t step = (tensor->strides ? tensor->strides[axis] : layout.count) * layout.item;
        int32_t last = layout.rank - 1;
        if (tensor->shape[axis] == 1)
            continue;
        if (last >= 0 && step == layout.shape[last] * layout.step[last])
            layout.shape[last] *= tensor->shape[axis];
        else if (layout.rank == TP_COPY_AXES)
            return tp_bad_argument(staging->binding, position,
                                   "has strides on more than 8 axes; make it contiguous");
        else
            layout.shape[layout.rank] = tensor->shape[axis], layout.step[layout.rank++] = step;
    }
    return tp_queue_copy(queue, dense, staging->extents[position].data, &layout);
}

static int tp_stage(tp_queue *queue, const tp_staging *staging, int32_t position, char *dense,
                    bool out) {
    const DLTensor *tensor = staging->tensors[position];
    const tp_extent *extent = &staging->extents[position];
    if (!tp_on_host(tensor->device))
        return tp_copy_on_device(queue, staging, position, dense, out);
    char *copy = staging->copies[position], *host = copy ? copy : extent->data;
    if (out)
        TP_TRY(tp_queue_download(queue, host, dense, (size_t)extent->bytes));
    if (copy)
        tp_copy(tensor, 0, extent->data, copy, out);
    return out ? 0 : tp_queue_upload(queue, dense, host, (size_t)extent->bytes);
}

static int tp_run_staged(tp_run *run, tp_staging *staging) {
    tp_model *model = run->model;
    const tp_entry *entry = staging->binding->entry;
    int32_t inputs = entry->signature.input_count;
    if (entry->runs_every_time)
        TP_TRY(tp_queue_refuse_capture(model->queue, entry));
    for (int32_t i = 0; i < staging->count; i++) {
        run->io[i] = staging->staged[i] ? run->arena + staging->staged[i] : staging->extents[i].data;
        /* A guarded index reads element 0, even of an empty tensor. */
        if (!staging->extents[i].bytes)
            run->io[i] = (void *)model->weights;
        if (staging->staged[i] && i < inputs)
            TP_TRY(tp_stage(model->queue, staging, i, run->io[i], false));
    }
    bool plainly = model->trace || model->watch || entry->runs_every_time;
    TP_TRY(tp_queue_run(model->queue, entry, run, plainly));
    tp_write_shapes(entry, run, staging->tensors, staging->extents);
    for (int32_t i = inputs; i < staging->count; i++)
        if (staging->staged[i] && staging->extents[i].bytes)
            TP_TRY(tp_stage(model->queue, staging, i, run->io[i], true));
    return 0;
}

static int tp_enqueue_locked(tp_model *model, tp_staging *staging, void *stream) {
    const tp_entry *entry = staging->binding->entry;
#if TP_OPENCL
    TP_TRY(tp_queue_admit(model->queue, staging->binding, &staging->tensors, staging->count));
#endif
    TP_TRY(tp_report_fault(model, "in an earlier call, "));
    tp_run run = {.model = model, .entry = entry->signature.name, .weights = model->weights};
    memcpy(run.d, staging->binding->d, (size_t)entry->symbol_count * sizeof *run.d);
    int64_t slots[TP_MAX_SLOTS], scratch = tp_device_aligned(entry->plan(run.d, slots));
    int64_t size = TP_COUNTER_BYTES + tp_min(scratch, TP_HUGE);
    for (int32_t i = 0; i < entry->slot_count; i++)
        size = tp_min(size + tp_device_aligned(tp_max(slots[i], 1)), TP_HUGE);
    TP_TRY(tp_plan_staging(model, staging, &size));
    if ((uint64_t)size > SIZE_MAX / 2)
        return tp_fail(TVMPACK_NO_RESOURCES, "%" PRId64 " bytes of intermediate results are more "
                       "than this process can address", size);

    size_t bytes = size > TP_COUNTER_BYTES ? (size_t)size : 0;
    int status = tp_queue_begin(model->queue, stream, bytes, staging->uses_host, &run.arena);
    if (!status && bytes) {
        run.scratch = run.arena + TP_COUNTER_BYTES;
        char *next = run.scratch + scratch;
        for (int32_t i = 0; i < entry->slot_count; next += tp_device_aligned(tp_max(slots[i++], 1)))
            run.slots[i] = next;
    }
    if (!status)
        status = tp_run_staged(&run, staging);
    int ended = tp_queue_end(model->queue);
    model->arena_size = tp_queue_arena_size(model->queue);
    TP_TRY(status ? status : ended);
    /* The caller may change or free its own memory as soon as we return. */
    if (staging->uses_host)
        TP_TRY(tp_queue_wait(model->queue));
    return staging->uses_host ? tp_report_fault(model, "") : 0;
}

static int tp_enqueue(tp_model *model, const char *name, DLTensor *const *tensors, int32_t count,
                      void *stream) {
    TP_TRY(tp_check_handle(model));
    tp_binding binding;
    TP_TRY(tp_bind_call(&binding, name, tensors, count));
    tp_staging staging = {.binding = &binding, .tensors = tensors, .count = count};
    tp_lock(&model->lock);
    int status = tp_enqueue_locked(model, &staging, stream);
    tp_unlock(&model->lock);
    for (int32_t i = 0; i < count; i++)
        tp_free_aligned(staging.copies[i]);
    return status;
}

TP_SHARED int tp_call(tp_model *model, const char *name, DLTensor *const *tensors, int32_t count) {
    return tp_enqueue(model, name, tensors, count, model ? model->stream : NULL);
}
