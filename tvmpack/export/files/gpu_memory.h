/* Part of backend.c: the weights and the arena, which are kept alike on every GPU. It needs
 * `finish`, which waits for the device, and `clear`, which enqueues zeros. */

static int upload_params(tp_device *device, const char *bytes) {
    TP_TRY(tp_allocate(device, tp_params_bytes, &device->params));
    TP_TRY(tp_write(device, device->params, bytes, tp_params_bytes));
    return finish(device);
}

static int load_params(tp_device *device, const char *path) {
    char *bytes = NULL;
    int status = tp_read_params(path, &bytes);
    status = status ? status : upload_params(device, bytes);
    tp_free_aligned(bytes);
    return status;
}

tp_memory tp_params(const tp_device *device) { return device->params; }

/* The arena only grows, so a steady run allocates nothing. */
int tp_reserve(tp_device *device, int64_t scratch_bytes, int count, const int64_t *bytes,
               tp_memory *slots) {
    int64_t start = TP_COUNTER_BYTES + tp_slot_bytes(scratch_bytes);
    int64_t total = start + tp_slots_bytes(count, bytes);
    if (total > device->arena_bytes) {
        TP_TRY(finish(device));
        tp_release(device, device->arena);
        device->arena_bytes = 0;
        TP_TRY(tp_allocate(device, total, &device->arena));
        TP_TRY(clear(device, device->arena, TP_COUNTER_BYTES));
        device->arena_bytes = total;
    }
    tp_place_slots(tp_at(device->arena, start), count, bytes, slots);
    return 0;
}
