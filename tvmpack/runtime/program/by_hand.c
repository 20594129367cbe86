/* The command line, for a person at the board. */

static const char usage[] =
    "usage: PROGRAM list\n"
    "       PROGRAM run ENTRY [INPUT.npy ...] [--outputs OUTPUT.npy ...] [--record FILE]\n"
    "       PROGRAM bench ENTRY [INPUT.npy ...] [--seconds S]\n"
    "options: --bundle FOLDER  the bundle; by default the program's own folder\n"
    "         --threads N      by default all the cores\n"
    "         --opencl-device D  gpu, cpu, a part of a name, or PLATFORM:DEVICE";

typedef struct {
    const char *bundle, *opencl_device, *recording;
    int32_t threads;
    double seconds;
    char **words; /* the command, the entry, the inputs' files, then the outputs' */
    int word_count, first_output;
} command_line;

static double parse_number(const char *option, const char *text, double low, double high) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= low && value <= high))
        die(BAD_USAGE, "%s takes a number from %g to %g, not \"%s\"", option, low, high, text);
    return value;
}

static command_line parse_command_line(int count, char **arguments) {
    command_line line = {folder_of(arguments[0]), NULL, NULL, 0, 1, arguments + 1, 0, -1};
    for (int i = 1; i < count; i++) {
        char *word = arguments[i];
        bool has_value = i + 1 < count;
        if (!strcmp(word, "--help") || !strcmp(word, "-h"))
            puts(usage), exit(0);
        else if (!strcmp(word, "--outputs"))
            line.first_output = line.word_count;
        else if (!strcmp(word, "--bundle") && has_value)
            line.bundle = arguments[++i];
        else if (!strcmp(word, "--opencl-device") && has_value)
            line.opencl_device = arguments[++i];
        else if (!strcmp(word, "--record") && has_value)
            line.recording = arguments[++i];
        else if (!strcmp(word, "--threads") && has_value)
            line.threads = (int32_t)parse_number(word, arguments[++i], 1, 1024);
        else if (!strcmp(word, "--seconds") && has_value)
            line.seconds = parse_number(word, arguments[++i], 0, 1e6);
        else if (word[0] == '-')
            die(BAD_USAGE, "%s is no option, or lacks its value\n%s", word, usage);
        else
            line.words[line.word_count++] = word;
    }
    return line;
}

static void check(int status) {
    if (status)
        die(status == TVMPACK_BAD_ARGUMENT ? BAD_USAGE : CANNOT_RUN, "%s", api.error());
}

/* Gives the path of its params, to free. */
static char *load_bundle(const char *folder) {
    size_t room = strlen(folder) + sizeof BUNDLE_LIBRARY + sizeof BUNDLE_PARAMS;
    char *path = allocate(room);
#if BUNDLE_LINKED
    use_linked_library();
#else
    snprintf(path, room, "%s/%s", folder, BUNDLE_LIBRARY);
    use_library(load_library(path));
#endif
    snprintf(path, room, "%s/%s", folder, BUNDLE_PARAMS);
    return path;
}

static void open_bundle(const command_line *line) {
    char *path = load_bundle(line->bundle);
    open_options options = {.size = sizeof options, .threads = line->threads};
    options.opencl_device = line->opencl_device;
    check(api.open(path, &options, &model));
    free_aligned(path);
}

/* With the sizes of `shape`, or else of the signature. */
static void print_tensor(const tvmpack_signature *entry, int32_t position, const int64_t *shape) {
    static const char *const kinds[] = {"int", "uint", "float", "", "bfloat", "", "bool"};
    const tvmpack_tensor_info *info = &entry->tensors[position];
    printf("%s: %s %s %s", entry->name, position < entry->input_count ? "input" : "output",
           info->name, kinds[info->dtype.code]);
    if (info->dtype.code != kDLBool)
        printf("%d", info->dtype.bits);
    printf("[");
    for (int32_t axis = 0; axis < info->ndim; axis++) {
        printf("%s", axis ? ", " : "");
        if (shape)
            printf("%" PRId64, shape[axis]);
        else
            printf("%s", info->sizes[axis]);
    }
    printf("]\n");
}

static void list_entries(void) {
    const tvmpack_signature *entry;
    for (int32_t index = 0; (entry = api.signature(index)); index++)
        for (int32_t i = 0; i < entry->input_count + entry->output_count; i++)
            print_tensor(entry, i, NULL);
}

static void run_entry(const call *self, char **files, int file_count, const char *record) {
    const tvmpack_signature *entry = self->signature;
    if (files && file_count != entry->output_count)
        die(BAD_USAGE, "%s has %d outputs, but --outputs names %d files", entry->name,
            (int)entry->output_count, file_count);
    check(record ? record_call(self, record) : run_call(self));
    for (int32_t i = entry->input_count; i < self->count; i++) {
        if (files)
            write_npy(*files++, self->tensors[i]);
        print_tensor(entry, i, self->tensors[i]->shape);
    }
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void bench_entry(const call *self, double seconds) {
    static double times[MAX_RUNS];
    int32_t runs;
    check(run_call(self));
    check(time_call(self, seconds, times, &runs));
    qsort(times, (size_t)runs, sizeof *times, by_value);
    printf("%s: median %.3f ms, min %.3f ms, p90 %.3f ms; runs %d, threads %d, arena %" PRIu64
           " bytes%s%s\n",
           self->signature->name, (times[(runs - 1) / 2] + times[runs / 2]) * 500, times[0] * 1e3,
           times[runs * 9 / 10] * 1e3, (int)runs, (int)api.threads(model),
           (uint64_t)api.arena_size(model), *emulator() ? "; emulated by " : "", emulator());
}

static int run_by_hand(int count, char **arguments) {
    command_line line = parse_command_line(count, arguments);
    bool has_outputs = line.first_output >= 0;
    int end_of_inputs = has_outputs ? line.first_output : line.word_count;
    const char *command = end_of_inputs ? line.words[0] : "";
    bool lists = !strcmp(command, "list") && line.word_count == 1;
    bool runs = !strcmp(command, "run") && end_of_inputs >= 2;
    bool benches = !strcmp(command, "bench") && end_of_inputs >= 2 && !has_outputs;
    if (!runs && (line.recording || (!lists && !benches)))
        die(BAD_USAGE, "this is none of the commands\n%s", usage);
    open_bundle(&line);
    call self = {0};
    for (int i = 2; i < end_of_inputs; i++)
        read_npy(line.words[i], add_tensor(&self));
    if (lists)
        list_entries();
    else
        check(add_outputs(&self, line.words[1]));
    if (runs)
        run_entry(&self, has_outputs ? line.words + end_of_inputs : NULL,
                  line.word_count - end_of_inputs, line.recording);
    if (benches)
        bench_entry(&self, line.seconds);
    free_call(&self);
    api.close(model);
    return 0;
}
