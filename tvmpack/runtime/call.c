/* Run an entry on the caller's tensors. Those that kernels cannot use in place (strided,
 * misaligned, or an output that overlaps an input) go through a temporary copy. */

typedef struct {
    char *data;
    int64_t bytes;
    uintptr_t low, high; /* the addresses that it touches */
    bool dense;
} tp_extent;

static tp_extent tp_extent_of(const DLTensor *tensor) {
    int64_t item = (tensor->dtype.bits + 7) / 8, count = 1, below = 0, above = 0;
    tp_extent extent = {.data = (char *)((uintptr_t)tensor->data + (uintptr_t)tensor->byte_offset)};
    extent.dense = (uintptr_t)extent.data % (uintptr_t)item == 0;
    for (int32_t axis = tensor->ndim - 1; axis >= 0; axis--) {
        int64_t size = tensor->shape[axis];
        int64_t stride = tensor->strides ? tensor->strides[axis] : count;
        extent.dense &= size == 1 || stride == count;
        *(stride < 0 ? &below : &above) += tp_mul(size - 1, stride);
        count = tp_mul(count, size);
    }
    extent.bytes = count * item;
    extent.dense |= count == 0;
    extent.low = (uintptr_t)extent.data + (uintptr_t)(below * item);
    extent.high = count ? (uintptr_t)extent.data + (uintptr_t)((above + 1) * item) : extent.low;
    return extent;
}

static bool tp_overlap(const tp_extent *a, const tp_extent *b) {
    return a->bytes && b->bytes && a->low < b->high && b->low < a->high;
}

/* Inlined for each size of element, so that memcpy becomes one move. */
__attribute__((always_inline)) static inline void tp_copy_row(
    char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count, size_t item) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, item);
}

/* Copy between `tensor`, from `axis` inwards, and dense memory. Returns the end of the latter. */
static char *tp_copy(const DLTensor *tensor, int32_t axis, char *strided, char *dense, bool out) {
    int64_t item = tensor->dtype.bits / 8, bytes = item;
    bool contiguous = true;
    for (int32_t inner = tensor->ndim - 1; inner >= axis; bytes *= tensor->shape[inner--])
        contiguous &= !tensor->strides || tensor->strides[inner] * item == bytes;
    if (contiguous) {
        memcpy(out ? strided : dense, out ? dense : strided, (size_t)bytes);
        return dense + bytes;
    }
    int64_t count = tensor->shape[axis], step = tensor->strides[axis] * item;
    if (axis < tensor->ndim - 1) {
        for (int64_t i = 0; i < count; i++)
            dense = tp_copy(tensor, axis + 1, strided + i * step, dense, out);
        return dense;
    }
    char *to = out ? strided : dense, *from = out ? dense : strided;
    int64_t to_step = out ? step : item, from_step = out ? item : step;
    if (item == 4)
        tp_copy_row(to, to_step, from, from_step, count, 4);
    else if (item == 1)
        tp_copy_row(to, to_step, from, from_step, count, 1);
    else
        tp_copy_row(to, to_step, from, from_step, count, (size_t)item);
    return dense + bytes;
}

static int tp_place(const tp_binding *binding, DLTensor *const *tensors, int32_t count,
                    tp_extent *extents, void **copies, void **io) {
    const tp_entry *entry = binding->entry;
    int32_t inputs = entry->signature.input_count;
    for (int32_t i = 0; i < count; i++) {
        tp_extent *extent = &extents[i];
        *extent = tp_extent_of(tensors[i]);
        if (extent->bytes && !tensors[i]->data)
            return tp_bad_argument(binding, i, "has no data");
        bool in_place = extent->dense;
        for (int32_t other = 0; i >= inputs && other < i; other++) {
            if (!tp_overlap(extent, &extents[other]))
                continue;
            /* Strided outputs may interleave without touching, as the columns of a matrix do. */
            bool certain = (extent->dense && extents[other].dense) ||
                           extent->data == extents[other].data;
            if (other >= inputs && certain)
                return tp_bad_argument(binding, i, "shares memory with another output");
            in_place = false;
        }
        if (!in_place && ((uint64_t)extent->bytes > SIZE_MAX / 2 ||
                          !(copies[i] = tp_alloc_aligned(TP_ALIGNMENT, (size_t)extent->bytes))))
            return tp_fail(TVMPACK_NO_RESOURCES, "%s: out of memory for a dense copy of \"%s\"",
                           entry->signature.name, entry->signature.tensors[i].name);
        io[i] = in_place ? extent->data : copies[i];
        if (!in_place && i < inputs)
            tp_copy(tensors[i], 0, extent->data, copies[i], false);
    }
    return 0;
}

/* Run `body` with the handle to itself, and with room in its arena. */
static int tp_execute(tp_run *run, int (*body)(tp_run *), const int64_t *slots, int32_t slot_count,
                      int64_t scratch) {
    tp_model *model = run->model;
    tp_notice_fork(model);
    tp_lock(&model->lock);
    run->level = model->level;
    run->calls_done = 0;
    run->weights = model->params ? model->params->bytes : NULL;
    int status = tp_reserve(run, slots, slot_count, scratch);
    if (!status)
        status = body(run);
    tp_unlock(&model->lock);
    return status;
}

static int tp_call(tp_model *model, const char *name, DLTensor *const *tensors, int32_t count) {
    if (!model)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the handle is NULL");
    tp_binding binding;
    TP_TRY(tp_bind(&binding, name, tensors, count, true));
    const tp_entry *entry = binding.entry;
    int32_t inputs = entry->signature.input_count;
    for (int32_t i = inputs; i < count; i++)
        TP_TRY(tp_check_kind(&binding, i, tensors[i]));
    TP_TRY(tp_check_shapes(&binding, tensors, inputs, count));

    tp_run run = {.model = model, .entry = entry->signature.name};
    memcpy(run.d, binding.d, (size_t)entry->symbol_count * sizeof *run.d);
    int64_t slots[TP_MAX_SLOTS], scratch = entry->plan(run.d, slots);
    tp_extent extents[TP_MAX_TENSORS];
    void *copies[TP_MAX_TENSORS] = {0};
    int status = tp_place(&binding, tensors, count, extents, copies, run.io);
    if (!status)
        status = tp_execute(&run, entry->run, slots, entry->slot_count, scratch);
    for (int32_t i = 0; i < count; i++) {
        if (copies[i] && i >= inputs && !status)
            tp_copy(tensors[i], 0, extents[i].data, copies[i], true);
        tp_free_aligned(copies[i]);
    }
    return status;
}
