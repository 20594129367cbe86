/* A short way from a typed function to a vendor's, which may itself take less time than the general
 * checks of a call. Generated code gives these constants. Whatever they refuse takes the long way. */

#define TP_INLINE __attribute__((always_inline, unused)) static inline

/* Whether the tensor is just as the entry wants it, and can be used in place, at `*data`. */
TP_INLINE bool tp_is_plain(const DLTensor *tensor, DLDataType type, int32_t ndim,
                           const int64_t *shape, void **data) {
    if (!tensor || tensor->ndim != ndim || (ndim && !tensor->shape) || !tensor->data ||
        tensor->device.device_type != kDLCPU || __builtin_memcmp(&tensor->dtype, &type, sizeof type))
        return false;
    int64_t stride = 1;
    for (int32_t axis = ndim - 1; axis >= 0; stride *= shape[axis--])
        if (tensor->shape[axis] != shape[axis] || (tensor->strides && tensor->strides[axis] != stride))
            return false;
    uintptr_t address = (uintptr_t)tensor->data + (uintptr_t)tensor->byte_offset;
    *data = (void *)address;
    return address % (type.bits / 8) == 0;
}

TP_INLINE bool tp_are_apart(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes) {
    return (uintptr_t)a + a_bytes <= (uintptr_t)b || (uintptr_t)b + b_bytes <= (uintptr_t)a;
}

TP_INLINE int tp_run_directly(tp_run *run, const tp_entry *entry);
TP_INLINE int tp_launch_region(tp_run *run, tp_region region, void *memory);
