/* A handle's contexts for its offloads, and calling a region. */

static int tp_offload_failed(const char *where, const char *what, const tp_offload_call *call) {
    return tp_fail(TVMPACK_OFFLOAD_FAILED, "%s: %s failed with status %" PRId64, where, what,
                   call->status);
}

/* On failure the states that are not NULL must still be closed. `stream` is OpenCL's, or NULL. */
static int tp_open_offloads(void **states, void *stream) {
    for (int i = 0; i < TP_OFFLOADS; i++) {
        tp_offload_call call = {.state = tp_alloc_aligned(TP_ALIGNMENT, tp_offloads[i]->state_size)};
        if (!call.state)
            return tp_out_of_memory();
        memset(call.state, 0, tp_offloads[i]->state_size);
        call.stream = stream;
        const char *failed = tp_offloads[i]->init(&call);
        if (failed) {
            tp_free_aligned(call.state);
            return tp_offload_failed("cannot open the library", failed, &call);
        }
        states[i] = call.state;
    }
    return 0;
}

static void tp_close_offloads(void **states) {
    for (int i = TP_OFFLOADS - 1; i >= 0; i--) {
        if (states[i])
            tp_offloads[i]->shutdown(&(tp_offload_call){.state = states[i]});
        tp_free_aligned(states[i]);
    }
}

/* Where a region's tensors and its memory are, as the runtime addresses them. */
typedef struct {
    void *const *tensors;
    char *memory;
    bool on_host;
} tp_region_places;

typedef struct {
    tp_offload_call call;
    tp_run *run;
    tp_region_places places;
    int status;
} tp_watched_call;

static int tp_show_from_region(tp_offload_call *call, int32_t tensor, int64_t offset) {
    tp_watched_call *self = (tp_watched_call *)call;
    char *start = tensor == TP_IN_MEMORY ? self->places.memory : self->places.tensors[tensor];
    tp_shown shown = {self->run->next_layer, start + offset, self->places.on_host, NULL};
    return self->status = self->run->show(self->run, shown);
}

static int tp_call_watched(tp_watched_call self, tp_offload_function *region) {
    self.call.show = tp_show_from_region;
    const char *failed = region(&self.call);
    return failed && !self.status ? tp_offload_failed(self.run->entry, failed, &self.call)
                                  : self.status;
}

static inline int tp_call_region(tp_run *run, tp_offload_function *region, tp_offload_call call,
                                 tp_region_places places) {
    if (run->show && tp_is_watched(run))
        return tp_call_watched((tp_watched_call){call, run, places, 0}, region);
    const char *failed = region(&call);
    return failed ? tp_offload_failed(run->entry, failed, &call) : 0;
}
