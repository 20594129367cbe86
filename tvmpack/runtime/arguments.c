/* Check a call's tensors against an entry's signature, and choose among variants. */

typedef struct {
    const tp_entry *entry;
    bool quiet; /* while variants are tried: a misfit is then no error, and needs no message */
    int64_t d[TP_MAX_SYMBOLS];
    int64_t axes[TP_MAX_AXES]; /* of all its tensors, one after another */
} tp_binding;

static void tp_append_type(tp_text *out, DLDataType type) {
    static const char kinds[][8] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    tp_append(out, "%s", type.code <= kDLBool ? kinds[type.code] : "type");
    if (type.code != kDLBool)
        tp_append(out, "%d", type.bits);
    if (type.lanes != 1)
        tp_append(out, "x%d", type.lanes);
}

static void tp_append_shape(tp_text *out, const int64_t *shape, int32_t ndim) {
    tp_append(out, "[");
    for (int32_t axis = 0; axis < ndim; axis++)
        tp_append(out, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    tp_append(out, "]");
}

static void tp_append_argument(tp_text *out, const tp_entry *entry, int32_t position) {
    const tvmpack_signature *signature = &entry->signature;
    tp_append(out, "%s: %s \"%s\" ", signature->name,
              position < signature->input_count ? "input" : "output",
              signature->tensors[position].name);
}

static void tp_append_sizes(tp_text *out, const tp_binding *binding) {
    for (int32_t i = 0; i < binding->entry->symbol_count; i++)
        tp_append(out, "%s%s = %" PRId64, i ? ", " : ", with ", binding->entry->symbols[i].name,
                  binding->d[i]);
}

static int tp_bad_argument(const tp_binding *binding, int32_t position, const char *problem) {
    if (binding->quiet)
        return TVMPACK_BAD_ARGUMENT;
    tp_text out = {.length = 0};
    tp_append_argument(&out, binding->entry, position);
    return tp_fail(TVMPACK_BAD_ARGUMENT, "%s%s", out.text, problem);
}

static bool tp_depends_on_data(const tvmpack_tensor_info *info) {
    for (int32_t axis = 0; axis < info->ndim; axis++)
        if (info->shape[axis] == TP_FROM_DATA)
            return true;
    return false;
}

static const int64_t *tp_bound_shape(const tp_binding *binding, int32_t position) {
    const int64_t *shape = binding->axes;
    for (int32_t i = 0; i < position; i++)
        shape += binding->entry->signature.tensors[i].ndim;
    return shape;
}

static int tp_mismatch(const tp_binding *binding, int32_t position, const DLTensor *tensor,
                       bool sizes_known) {
    if (binding->quiet)
        return TVMPACK_BAD_ARGUMENT;
    const tvmpack_tensor_info *info = &binding->entry->signature.tensors[position];
    tp_text out = {.length = 0};
    tp_append(&out, "must be ");
    tp_append_type(&out, info->dtype);
    tp_append(&out, "[");
    for (int32_t axis = 0; axis < info->ndim; axis++)
        tp_append(&out, "%s%s", axis ? ", " : "", info->sizes[axis]);
    tp_append(&out, "]");
    if (sizes_known && tp_depends_on_data(info)) {
        tp_append(&out, " at its largest, which is ");
        tp_append_shape(&out, tp_bound_shape(binding, position), info->ndim);
    }
    if (sizes_known)
        tp_append_sizes(&out, binding);
    tp_append(&out, ", but is ");
    tp_append_type(&out, tensor->dtype);
    tp_append_shape(&out, tensor->shape, tensor->ndim);
    return tp_bad_argument(binding, position, out.text);
}

static bool tp_on_host(DLDevice device) {
    return device.device_type == kDLCPU || device.device_type == kDLCUDAHost;
}

static int tp_check_kind(const tp_binding *binding, int32_t position, const DLTensor *tensor) {
    const tvmpack_tensor_info *info = &binding->entry->signature.tensors[position];
    if (!tensor)
        return tp_bad_argument(binding, position, "is NULL, or not a tensor");
    if (tensor->ndim < 0 || tensor->ndim > 64 || (tensor->ndim && !tensor->shape))
        return tp_bad_argument(binding, position, "has no valid shape");
#if TP_GPU
    if (!tp_on_host(tensor->device) && !tp_is_device_memory(tensor->device))
        return tp_bad_argument(binding, position, "is on another kind of device than the library's");
#else
    if (!tp_on_host(tensor->device))
        return tp_bad_argument(binding, position, "is not in the CPU's memory (kDLCPU)");
#endif
    bool same_type = tensor->dtype.code == info->dtype.code &&
                     tensor->dtype.bits == info->dtype.bits && tensor->dtype.lanes == 1;
    if (!same_type || tensor->ndim != info->ndim)
        return tp_mismatch(binding, position, tensor, false);
    return 0;
}

static int tp_check_shapes(const tp_binding *binding, DLTensor *const *tensors, int32_t start,
                           int32_t stop) {
    const int64_t *wanted = tp_bound_shape(binding, start);
    for (int32_t i = start; i < stop; i++)
        for (int32_t axis = 0; axis < tensors[i]->ndim; axis++)
            if (tensors[i]->shape[axis] != *wanted++)
                return tp_mismatch(binding, i, tensors[i], true);
    return 0;
}

static int tp_check_count(const tp_binding *binding, int32_t count, bool with_outputs) {
    const tvmpack_signature *signature = &binding->entry->signature;
    int32_t wanted = signature->input_count + (with_outputs ? signature->output_count : 0);
    if (count == wanted)
        return 0;
    if (binding->quiet)
        return TVMPACK_BAD_ARGUMENT;
    const char *things = with_outputs ? "tensors, inputs then outputs" : "inputs";
    if (wanted == 1)
        things = with_outputs ? "tensor" : "input";
    tp_text names = {.length = 0};
    for (int32_t i = 0; i < wanted; i++)
        tp_append(&names, "%s%s", i ? ", " : "", signature->tensors[i].name);
    return tp_fail(TVMPACK_BAD_ARGUMENT, "%s takes %d %s (%s), but got %d", signature->name,
                   (int)wanted, things, names.text, (int)count);
}

static int tp_out_of_range(const tp_binding *binding, const tp_symbol *symbol, int64_t value) {
    if (binding->quiet)
        return TVMPACK_BAD_ARGUMENT;
    tp_text out = {.length = 0};
    tp_append(&out, "has %s = %" PRId64 " on axis %d, outside its range %" PRId64 "..%" PRId64,
              symbol->name, value, (int)symbol->axis, symbol->low, symbol->high);
    return tp_bad_argument(binding, symbol->input, out.text);
}

static bool tp_has_negative_axis(const tp_binding *binding) {
    const tvmpack_signature *signature = &binding->entry->signature;
    const int64_t *end = tp_bound_shape(binding, signature->input_count + signature->output_count);
    for (const int64_t *axis = binding->axes; axis < end; axis++)
        if (*axis < 0)
            return true;
    return false;
}

static int tp_bind_inputs(tp_binding *binding, DLTensor *const *tensors) {
    const tp_entry *entry = binding->entry;
    for (int32_t i = 0; i < entry->signature.input_count; i++)
        TP_TRY(tp_check_kind(binding, i, tensors[i]));
    for (int32_t i = 0; i < entry->symbol_count; i++) {
        const tp_symbol *symbol = &entry->symbols[i];
        int64_t size = tp_max(tensors[symbol->input]->shape[symbol->axis], -TP_HUGE);
        int64_t value = binding->d[i] = (tp_min(size, TP_HUGE) - symbol->shift) / symbol->scale;
        if (value < symbol->low || value > symbol->high)
            return tp_out_of_range(binding, symbol, value);
    }
    const char *broken = entry->shapes(binding->d, binding->axes);
    TP_TRY(tp_check_shapes(binding, tensors, 0, entry->signature.input_count));
    if (!broken && tp_has_negative_axis(binding))
        broken = "an output would have a negative size";
    if (!broken)
        return 0;
    if (binding->quiet)
        return TVMPACK_BAD_ARGUMENT;
    tp_text sizes = {.length = 0};
    tp_append_sizes(&sizes, binding);
    return tp_fail(TVMPACK_BAD_ARGUMENT, "%s: the inputs' sizes do not suit the model%s: %s",
                   entry->signature.name, sizes.text, broken);
}

static int tp_bind_entry(tp_binding *binding, const tp_entry *entry, DLTensor *const *tensors,
                         int32_t count, bool with_outputs) {
    binding->entry = entry;
    TP_TRY(tp_check_count(binding, count, with_outputs));
    return tp_bind_inputs(binding, tensors);
}

static int tp_unknown_entry(const char *name) {
    tp_text names = {.length = 0};
    for (int32_t i = 0; i < tp_library.entry_count; i++)
        tp_append(&names, "%s%s", i ? ", " : "", tp_library.entries[i].signature.name);
    return tp_fail(TVMPACK_BAD_ARGUMENT, "there is no entry \"%s\"; the entries are %s", name,
                   names.text);
}

static int tp_explain_misfits(tp_binding *binding, const char *function, DLTensor *const *tensors,
                              int32_t count, bool with_outputs) {
    tp_text reasons = {.length = 0};
    for (int32_t i = 0; i < tp_library.entry_count; i++) {
        const tp_entry *entry = &tp_library.entries[i];
        if (!strcmp(entry->signature.function, function) &&
            tp_bind_entry(binding, entry, tensors, count, with_outputs))
            tp_append(&reasons, "\n  %s", tp_error());
    }
    if (!reasons.length)
        return tp_unknown_entry(function);
    return tp_fail(TVMPACK_BAD_ARGUMENT, "no variant of %s fits:%s", function, reasons.text);
}

static int tp_choose_variant(tp_binding *binding, const char *function, DLTensor *const *tensors,
                             int32_t count, bool with_outputs) {
    const tp_entry *best = NULL;
    tp_text tied;
    tied.length = 0;
    binding->quiet = true;
    for (int32_t i = 0; i < tp_library.entry_count; i++) {
        const tp_entry *entry = &tp_library.entries[i];
        if (strcmp(entry->signature.function, function) ||
            tp_bind_entry(binding, entry, tensors, count, with_outputs))
            continue;
        if (!best || entry->looseness < best->looseness)
            best = entry, tied.length = 0;
        else if (entry->looseness == best->looseness)
            tp_append(&tied, ", %s", entry->signature.name);
    }
    binding->quiet = false;
    if (!best)
        return tp_explain_misfits(binding, function, tensors, count, with_outputs);
    if (tied.length)
        return tp_fail(TVMPACK_BAD_ARGUMENT,
                       "these variants of %s fit equally well: %s%s; call one by its own name",
                       function, best->signature.name, tied.text);
    return tp_bind_entry(binding, best, tensors, count, with_outputs);
}

/* Find the entry for a name and its inputs, and the sizes that they give it. */
static int tp_bind(tp_binding *binding, const char *name, DLTensor *const *tensors, int32_t count,
                   bool with_outputs) {
    binding->quiet = false;
    if (!name || (count > 0 && !tensors))
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the entry's name or the list of tensors is NULL");
    for (int32_t i = 0; i < tp_library.entry_count; i++)
        if (!strcmp(tp_library.entries[i].signature.name, name))
            return tp_bind_entry(binding, &tp_library.entries[i], tensors, count, with_outputs);
    return tp_choose_variant(binding, name, tensors, count, with_outputs);
}

/* The same for a call, whose outputs must fit too. */
static int tp_bind_call(tp_binding *binding, const char *name, DLTensor *const *tensors,
                        int32_t count) {
    TP_TRY(tp_bind(binding, name, tensors, count, true));
    int32_t inputs = binding->entry->signature.input_count;
    for (int32_t i = inputs; i < count; i++)
        TP_TRY(tp_check_kind(binding, i, tensors[i]));
    return tp_check_shapes(binding, tensors, inputs, count);
}

/* Those that the caller's version of the struct lacks are 0. It also clears `*model`. */
static int tp_read_options(const tp_options *given, tp_model **model, tp_options *options) {
    *options = (tp_options){0};
    if (!model)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the place for the handle is NULL");
    *model = NULL;
    if (tp_fork_error)
        return tp_fail(TVMPACK_NO_RESOURCES, "memory ran out while the library was loaded");
    if (given && given->size < sizeof given->size)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "options.size must be set to sizeof options");
    if (given)
        memcpy(options, given, given->size < sizeof *options ? given->size : sizeof *options);
    if (options->threads < 0 || options->threads > TP_MAX_THREADS)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "threads must be from 0 to %d, not %d", TP_MAX_THREADS,
                       (int)options->threads);
    return 0;
}
