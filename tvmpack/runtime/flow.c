/* Sizes that an entry finds while it runs, on which its branches and loops also depend. */

TP_SHARED int tp_unsuitable(const tp_run *run, const char *requirement) {
    return tp_fail(TVMPACK_BAD_ARGUMENT, "%s: the inputs do not suit the model: %s", run->entry,
                   requirement);
}

TP_SHARED int tp_set_size(tp_run *run, int32_t index, int64_t value, int64_t low, int64_t high,
                          const char *name) {
    if (value < low || value > high)
        return tp_fail(TVMPACK_BAD_ARGUMENT,
                       "%s: the inputs give %s = %" PRId64 ", outside its range %" PRId64
                       "..%" PRId64, run->entry, name, value, low, high);
    run->d[index] = value;
    return 0;
}

TP_SHARED int tp_read_size(TP_OPTIONAL tp_run *run, const void *tensor, int64_t position,
                           int64_t *value) {
    const char *element = (const char *)tensor + position * (int64_t)sizeof *value;
#if TP_GPU
    TP_TRY(tp_queue_download(run->model->queue, value, element, sizeof *value));
    /* A value that came of a fault must not steer anything. */
    TP_TRY(tp_report_fault(run->model, ""));
#else
    memcpy(value, element, sizeof *value);
#endif
    *value = tp_max(tp_min(*value, INT32_MAX), -INT32_MAX);
    return 0;
}

/* After a run, give the outputs the shapes that it found. Their `extents` shrink with them. */
static void tp_write_shapes(const tp_entry *entry, const tp_run *run, DLTensor *const *tensors,
                            tp_extent *extents) {
    if (!entry->found_shapes)
        return;
    int64_t axes[TP_MAX_AXES], *found = axes;
    entry->found_shapes(run->d, axes);
    int32_t first = entry->signature.input_count, end = first + entry->signature.output_count;
    for (int32_t i = first; i < end; found += tensors[i++]->ndim) {
        DLTensor *tensor = tensors[i];
        if (!tp_depends_on_data(&entry->signature.tensors[i]))
            continue;
        int64_t count = 1;
        for (int32_t axis = tensor->ndim - 1; axis >= 0; count *= found[axis--]) {
            tensor->shape[axis] = found[axis];
            if (tensor->strides && extents[i].dense)
                tensor->strides[axis] = count;
        }
        extents[i].bytes = count * (tensor->dtype.bits / 8);
    }
}
