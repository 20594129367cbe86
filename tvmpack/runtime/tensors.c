/* Where a caller's tensors lie, and copying those on the host that are not dense. */

typedef struct {
    char *data;
    int64_t bytes;
    uintptr_t low, high; /* the addresses that it touches */
    bool dense;
    bool repeats; /* it certainly has two elements in one place, as a broadcast has */
    bool made_up; /* as OpenCL's addresses are, which say nothing of the host's */
} tp_extent;

static tp_extent tp_extent_of(const DLTensor *tensor) {
    int64_t item = (tensor->dtype.bits + 7) / 8, count = 1, below = 0, above = 0;
    tp_extent extent = {.data = (char *)((uintptr_t)tensor->data + (uintptr_t)tensor->byte_offset)};
    extent.dense = (uintptr_t)extent.data % (uintptr_t)item == 0;
    extent.made_up = tensor->device.device_type == kDLOpenCL;
    for (int32_t axis = tensor->ndim - 1; axis >= 0; axis--) {
        int64_t size = tensor->shape[axis];
        int64_t stride = tensor->strides ? tensor->strides[axis] : count;
        extent.dense &= size == 1 || stride == count;
        extent.repeats |= size > 1 && stride == 0;
        *(stride < 0 ? &below : &above) += tp_mul(size - 1, stride);
        count = tp_mul(count, size);
    }
    extent.bytes = count * item;
    extent.dense |= count == 0;
    extent.repeats = count && (extent.repeats || above - below + 1 < count);
    extent.low = (uintptr_t)extent.data + (uintptr_t)(below * item);
    extent.high = count ? (uintptr_t)extent.data + (uintptr_t)((above + 1) * item) : extent.low;
    return extent;
}

static bool tp_overlap(const tp_extent *a, const tp_extent *b) {
    return a->bytes && b->bytes && a->made_up == b->made_up && a->low < b->high && b->low < a->high;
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

/* Fills `extents[position]`, after those before it. A tensor cannot be used `in_place` if it is
 * strided, misaligned, or an output that overlaps an input. */
static int tp_locate(const tp_binding *binding, DLTensor *const *tensors, int32_t position,
                     tp_extent *extents, bool *in_place) {
    int32_t inputs = binding->entry->signature.input_count;
    tp_extent *extent = &extents[position];
    *extent = tp_extent_of(tensors[position]);
    *in_place = extent->dense;
    if (extent->bytes && !tensors[position]->data)
        return tp_bad_argument(binding, position, "has no data");
    if (position >= inputs && extent->repeats)
        return tp_bad_argument(binding, position, "has strides that put two elements in one place");
    for (int32_t other = 0; position >= inputs && other < position; other++) {
        if (!tp_overlap(extent, &extents[other]))
            continue;
        /* Strided outputs may interleave without touching, as the columns of a matrix do. */
        bool certain =
            (extent->dense && extents[other].dense) || extent->data == extents[other].data;
        if (other >= inputs && certain)
            return tp_bad_argument(binding, position, "shares memory with another output");
        *in_place = false;
    }
    return 0;
}

static int tp_alloc_copy(const tp_binding *binding, int32_t position, const tp_extent *extent,
                         char **copy) {
    const tvmpack_signature *signature = &binding->entry->signature;
    if ((uint64_t)extent->bytes > SIZE_MAX / 2 ||
        !(*copy = tp_alloc_aligned(TP_ALIGNMENT, (size_t)extent->bytes)))
        return tp_fail(TVMPACK_NO_RESOURCES, "%s: out of memory for a dense copy of \"%s\"",
                       signature->name, signature->tensors[position].name);
    return 0;
}
