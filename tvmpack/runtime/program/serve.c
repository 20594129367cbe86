/* Answer tvmpack over the standard input and output. The library, the params and the tensors all
 * come that way, so the two machines share nothing else. runners/channel.py is the other end.
 *
 * A message is a header in text, "tvmpack CODE SIZE CHECKSUM;" in hexadecimal, and SIZE bytes with
 * that Adler-32. A request's code is below, and a reply's is the library's status, with the error's
 * text if it is not 0. Numbers take 8 bytes, little-endian, and text follows its length. A tensor is
 * its type's code and bits, its count of axes, its shape, and its data unless only RESOLVE reads it.
 * The program speaks first, with the name of its emulator.
 */

enum {
    ECHO,    /* bytes: the same */
    LOAD,    /* count, then each library's name and bytes, with ours last: its signatures */
    PARAMS,  /* the params' file: nothing */
    OPEN,    /* threads, an OpenCL device: nothing; it replaces the handle */
    STATE,   /* nothing: threads and the arena's size */
    RESOLVE, /* name, count, inputs: the entry's name */
    RUN,     /* name, count, inputs: the entry's name and its outputs */
    TIME,    /* as RUN, then nanoseconds and whether to trace: pairs of a call and its seconds */
    WATCH,   /* as RUN, then pairs of a layer and the tensor that replaces it, in order: each layer's
              * index, build and tensor; WHOLE_RUN; the status; the error, or what RUN gives */
    TRIALS,  /* the plan that trials.c describes: a reply for each line, and then an empty one */
};
#define WHOLE_RUN (-1) /* in place of a call */
#define HEADER_SIZE (sizeof "tvmpack 00 0000000000000000 00000000;" - 1)

typedef struct {
    char *bytes;
    size_t size, at; /* the room, and how much is read or written */
} message;

static FILE *replies;
static message sent_params;
#ifdef BUNDLE_TRIALS
static void follow_plan(message *plan);
#endif

static uint32_t adler32(const char *bytes, size_t size) {
    enum { MODULUS = 65521, BEFORE_OVERFLOW = 5552 };
    uint32_t low = 1, high = 0;
    for (size_t at = 0; at < size; low %= MODULUS, high %= MODULUS)
        for (size_t end = size - at < BEFORE_OVERFLOW ? size : at + BEFORE_OVERFLOW; at < end; at++)
            high += low += (unsigned char)bytes[at];
    return high << 16 | low;
}

static void require_intact(bool condition) {
    if (!condition)
        die(CANNOT_RUN, "its input was changed or cut short on its way here");
}

/* False at the end of the input. */
static bool receive(FILE *input, unsigned *code, message *request) {
    char header[HEADER_SIZE + 1] = "";
    if (fread(header, 1, HEADER_SIZE, input) == 0)
        return false;
    uint64_t size;
    uint32_t sum;
    require_intact(sscanf(header, "tvmpack %x %" SCNx64 " %" SCNx32, code, &size, &sum) == 3);
    *request = (message){allocate(size), (size_t)size, 0};
    require_intact(fread(request->bytes, 1, request->size, input) == size &&
                   adler32(request->bytes, request->size) == sum);
    return true;
}

static void send_reply(FILE *output, int status, message *reply) {
    fprintf(output, "tvmpack %02x %016" PRIx64 " %08" PRIx32 ";", (unsigned)status,
            (uint64_t)reply->at, adler32(reply->bytes, reply->at));
    if ((reply->at && fwrite(reply->bytes, reply->at, 1, output) != 1) || fflush(output))
        die(CANNOT_RUN, "cannot write to the standard output: %s", strerror(errno));
    reply->at = 0;
}

static void put(message *to, const void *bytes, size_t size) {
    if (size >= to->size - to->at) {
        to->size = to->at + to->at / 2 + size + 4096;
        if (to->size < size || !(to->bytes = realloc(to->bytes, to->size)))
            die(CANNOT_RUN, "out of memory for the results");
    }
    memcpy(to->bytes + to->at, bytes, size);
    to->at += size;
}

static void put_number(message *to, int64_t number) { put(to, &number, sizeof number); }

static void put_text(message *to, const char *text) {
    put_number(to, (int64_t)strlen(text));
    put(to, text, strlen(text));
}

static void put_kind(message *to, DLDataType type, int32_t ndim, const int64_t *shape) {
    put_number(to, type.code), put_number(to, type.bits), put_number(to, ndim);
    for (int32_t axis = 0; axis < ndim; axis++)
        put_number(to, shape[axis]);
}

static void put_tensor(message *to, const DLTensor *tensor) {
    put_kind(to, tensor->dtype, tensor->ndim, tensor->shape);
    put(to, tensor->data, (size_t)bytes_of(tensor));
}

static void put_time(void *to, int32_t position, double seconds) {
    put_number(to, position);
    put(to, &seconds, sizeof seconds);
}

static void put_signatures(message *to) {
    const tvmpack_signature *entry;
    for (int32_t index = 0; (entry = api.signature(index)); index++) {
        put_text(to, entry->name), put_text(to, entry->function);
        put_number(to, entry->input_count), put_number(to, entry->output_count);
        for (int32_t i = 0; i < entry->input_count + entry->output_count; i++) {
            const tvmpack_tensor_info *info = &entry->tensors[i];
            put_text(to, info->name);
            put_kind(to, info->dtype, info->ndim, info->shape);
            for (int32_t axis = 0; axis < info->ndim; axis++)
                put_text(to, info->sizes[axis]);
        }
    }
}

static int64_t take_number(message *from) {
    int64_t number;
    require_intact(sizeof number <= from->size - from->at);
    memcpy(&number, from->bytes + from->at, sizeof number);
    from->at += sizeof number;
    return number;
}

/* An aligned copy, followed by a zero. */
static char *take_bytes(message *from, uint64_t size) {
    require_intact(size <= from->size - from->at);
    char *copy = memcpy(allocate(size), from->bytes + from->at, (size_t)size);
    from->at += (size_t)size;
    copy[size] = 0;
    return copy;
}

#if !BUNDLE_LINKED
static void load_sent_library(const char *program, message *request) {
    int64_t count = take_number(request);
    require_intact(count > 0 && (uint64_t)count < request->size);
    sent_file *files = allocate((uint64_t)count * sizeof *files);
    for (sent_file *file = files; file < files + count; file++) {
        file->name = take_bytes(request, (uint64_t)take_number(request));
        file->size = (size_t)take_number(request);
        require_intact(file->size <= request->size - request->at && !strchr(file->name, '/'));
        file->bytes = request->bytes + request->at, request->at += file->size;
    }
    use_library(load_library_from_memory(folder_of(program), files, (int)count));
    for (int64_t i = 0; i < count; i++)
        free_aligned((char *)files[i].name);
    free_aligned(files);
}
#endif

static void take_tensor(message *from, DLTensor *tensor, bool with_data) {
    tensor->dtype.code = (uint8_t)take_number(from);
    tensor->dtype.bits = (uint8_t)take_number(from);
    tensor->dtype.lanes = 1;
    tensor->ndim = (int32_t)take_number(from);
    require_intact(tensor->ndim >= 0 && tensor->ndim <= MAX_AXES);
    for (int32_t axis = 0; axis < tensor->ndim; axis++)
        tensor->shape[axis] = take_number(from);
    if (with_data)
        tensor->data = take_bytes(from, bytes_of(tensor));
}

static int answer_time(const call *self, message *request, message *reply) {
    static double times[MAX_RUNS];
    double seconds = (double)take_number(request) * 1e-9;
    bool traced = take_number(request);
    int32_t runs = 0;
    api.set_trace(model, traced ? put_time : NULL, reply);
    int status = time_call(self, seconds, times, &runs);
    api.set_trace(model, NULL, NULL);
    for (int32_t i = 0; i < runs; i++)
        put_time(reply, WHOLE_RUN, times[i]);
    return status;
}

typedef struct {
    message *request, *reply;
    int64_t next; /* the layer that the request replaces next */
} watcher;

static int64_t next_replaced(message *request) {
    return request->at < request->size ? take_number(request) : WHOLE_RUN;
}

static int put_layer(void *context, const tvmpack_layer *layer) {
    watcher *self = context;
    const DLTensor *ours = &layer->tensor;
    put_number(self->reply, layer->index), put_text(self->reply, layer->build);
    put_tensor(self->reply, ours);
    if (self->next != layer->index)
        return 0;
    call holder = {0};
    DLTensor *given = add_tensor(&holder);
    take_tensor(self->request, given, true);
    bool fits = bytes_of(given) == bytes_of(ours);
    if (fits)
        memcpy(ours->data, given->data, (size_t)bytes_of(ours));
    free_call(&holder);
    self->next = next_replaced(self->request);
    return fits;
}

/* The layers before a failure are worth having, so that is a part of the reply. */
static bool answer_watch(const call *self, message *request, message *reply) {
    require_intact(api.set_watch != NULL);
    api.set_watch(model, put_layer, &(watcher){request, reply, next_replaced(request)});
    int status = run_call(self);
    api.set_watch(model, NULL, NULL);
    put_number(reply, WHOLE_RUN), put_number(reply, status);
    if (status)
        put_text(reply, api.error());
    return !status;
}

static int answer_call(unsigned code, message *request, message *reply) {
    char *name = take_bytes(request, (uint64_t)take_number(request));
    call self = {0};
    for (int64_t left = take_number(request); left > 0; left--)
        take_tensor(request, add_tensor(&self), code != RESOLVE);
    int status = code == RESOLVE ? api.resolve(name, self.tensors, self.count, &self.signature)
                                 : add_outputs(&self, name);
    /* For TIME, this is the warm-up. */
    if (!status && code != RESOLVE && code != WATCH)
        status = run_call(&self);
    if (!status && code == TIME) {
        status = answer_time(&self, request, reply);
    } else if (!status && (code != WATCH || answer_watch(&self, request, reply))) {
        put_text(reply, self.signature->name);
        for (int32_t i = self.signature->input_count; i < self.count; i++)
            put_tensor(reply, self.tensors[i]);
    }
    free_call(&self);
    free_aligned(name);
    return status;
}

static int answer(unsigned code, message *request, message *reply, const char *program) {
    switch (code) {
    case ECHO:
        put(reply, request->bytes, request->size);
        return 0;
    case LOAD:
#if BUNDLE_LINKED
        (void)program;
        use_linked_library();
#else
        load_sent_library(program, request);
#endif
        put_signatures(reply);
        return 0;
    case PARAMS:
        sent_params = *request;
        request->bytes = NULL;
        return 0;
    case OPEN:
        api.close(model);
        open_options options = {.size = sizeof options, .threads = (int32_t)take_number(request)};
        char *device = take_bytes(request, (uint64_t)take_number(request));
        options.opencl_device = device;
        int status = api.open_memory(sent_params.bytes, sent_params.size, &options, &model);
        free_aligned(device);
        return status;
    case STATE:
        put_number(reply, api.threads(model)), put_number(reply, (int64_t)api.arena_size(model));
        return 0;
#ifdef BUNDLE_TRIALS
    case TRIALS:
        follow_plan(request);
        return 0;
#endif
    default:
        require_intact(code <= WATCH);
        return answer_call(code, request, reply);
    }
}

static int serve(const char *program) {
    if (is_on_terminal())
        die(CANNOT_RUN, "a terminal would change the bytes; use \"ssh -T\" or \"adb shell -T\"");
    if (!(replies = take_output()))
        die(CANNOT_RUN, "there is no standard output");
    message request, reply = {0};
    put_text(&reply, emulator());
    send_reply(replies, 0, &reply);
    for (unsigned code; receive(stdin, &code, &request); free_aligned(request.bytes)) {
        int status = answer(code, &request, &reply, program);
        if (status) {
            reply.at = 0;
            put_text(&reply, api.error());
        }
        send_reply(replies, status, &reply);
    }
    if (model)
        api.close(model);
    free(reply.bytes);
    return 0;
}
