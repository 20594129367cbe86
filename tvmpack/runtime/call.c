/* Run an entry on the caller's tensors. Those that kernels cannot use in place go through a
 * temporary copy. */

static int tp_place(const tp_binding *binding, DLTensor *const *tensors, int32_t count,
                    tp_extent *extents, char **copies, void **io) {
    for (int32_t i = 0; i < count; i++) {
        bool in_place;
        TP_TRY(tp_locate(binding, tensors, i, extents, &in_place));
        if (!in_place)
            TP_TRY(tp_alloc_copy(binding, i, &extents[i], &copies[i]));
        io[i] = in_place ? extents[i].data : copies[i];
        if (!in_place && i < binding->entry->signature.input_count)
            tp_copy(tensors[i], 0, extents[i].data, copies[i], false);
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

TP_SHARED int tp_call(tp_model *model, const char *name, DLTensor *const *tensors, int32_t count) {
    if (!model)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the handle is NULL");
    tp_binding binding;
    TP_TRY(tp_bind_call(&binding, name, tensors, count));
    const tp_entry *entry = binding.entry;
    int32_t inputs = entry->signature.input_count;

    tp_run run = {.model = model, .entry = entry->signature.name};
    memcpy(run.d, binding.d, (size_t)entry->symbol_count * sizeof *run.d);
    int64_t slots[TP_MAX_SLOTS], scratch = entry->plan(run.d, slots);
    tp_extent extents[TP_MAX_TENSORS];
    char *copies[TP_MAX_TENSORS] = {0};
    int status = tp_place(&binding, tensors, count, extents, copies, run.io);
    if (!status)
        status = tp_execute(&run, entry->run, slots, entry->slot_count, scratch);
    if (!status)
        tp_write_shapes(entry, &run, tensors, extents);
    for (int32_t i = 0; i < count; i++) {
        if (copies[i] && i >= inputs && !status && extents[i].bytes)
            tp_copy(tensors[i], 0, extents[i].data, copies[i], true);
        tp_free_aligned(copies[i]);
    }
    return status;
}

#if TP_OFFLOADS
/* For a static entry whose tensors are all in `run`. */
TP_INLINE int tp_run_directly(tp_run *run, const tp_entry *entry) {
    tp_model *model = run->model;
    int64_t slots[TP_MAX_SLOTS], scratch = entry->plan(run->d, slots);
    if (entry->slot_count || scratch || !model->arena || model->generation != tp_generation)
        return tp_execute(run, entry->run, slots, entry->slot_count, scratch);
    tp_lock(&model->lock);
    run->level = model->level, run->weights = model->params->bytes;
    int status = entry->run(run);
    tp_unlock(&model->lock);
    return status;
}
#endif

static int tp_enqueue(tp_model *model, const char *name, DLTensor *const *tensors, int32_t count,
                      TP_OPTIONAL void *stream) {
    return tp_call(model, name, tensors, count);
}

static int tp_sync(tp_model *model) {
    return model ? 0 : tp_fail(TVMPACK_BAD_ARGUMENT, "the handle is NULL");
}
