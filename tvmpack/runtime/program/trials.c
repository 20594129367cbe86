/* Check and time tuning's candidates. Each is an entry of the bundle that computes a whole model.
 *
 * A plan is written as serve.c's messages are: a heading, the threads, whether to time each call,
 * the fewest passes, and the count of cases. A case has nanoseconds (0 to check alone), a count of
 * entries and their names, and a count of inputs and their tensors. Its first entry is the
 * reference. tuning/results.py describes the lines that come out.
 */
#include "difference.c"

#ifndef _WIN32
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#endif

#define MOST_PASSES 100
#define MOST_ENTRIES 256
#define OUTPUTS (-1) /* in place of a layer */
/* A run that is shorter than the first follows one of its own, since its weights and code would
 * still be cached. One that is shorter than the second is repeated until it is not. */
#define CACHED_SECONDS 0.03
#define SHORTEST_SECONDS 0.001

typedef struct {
    double seconds;
    int entry_count;
    char *entries[MOST_ENTRIES];
    call inputs;
} trial_case;

/* All that must outlive a crash. */
typedef struct {
    int case_number, entry, last_call, pass;
    enum { UNCHECKED, CHECKED, FAILED } states[MOST_ENTRIES];
} progress;

static struct {
    open_options options;
    const char *params_path; /* NULL if they were sent */
    bool traced;
    int least_passes, case_count;
    trial_case *cases;
    volatile progress *at;
    unsigned patience; /* the seconds after which a run counts as hanging */
    message line, sums; /* the latter has the seconds of each call */
} trials;

static void say(const char *format, ...) {
    char text[512];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    text[strcspn(text, "\r\n")] = 0;
    put(&trials.line, text, strlen(text));
}

static void end_line(void) {
    put(&trials.line, "\n", 1);
    if (!trials.params_path)
        send_reply(replies, 0, &trials.line);
    else if (fwrite(trials.line.bytes, trials.line.at, 1, replies) != 1 || fflush(replies))
        die(BAD_USAGE, "cannot write the results: %s", strerror(errno));
    trials.line.at = 0;
}

static void give_up_on_entry(const char *reason) {
    volatile progress *at = trials.at;
    at->states[at->entry] = FAILED;
    say("failed %d %d %d %s", at->case_number, at->entry, at->last_call + 1, reason);
    end_line();
}

/* With a new arena, so that no candidate finds the right answer left there. */
static void open_afresh(void) {
    api.close(model);
    check(trials.params_path
              ? api.open(trials.params_path, &trials.options, &model)
              : api.open_memory(sent_params.bytes, sent_params.size, &trials.options, &model));
}

/* Gives the seconds that it took, or a negative number if it failed. */
static double run_entry_of(const trial_case *own, int entry, call *self, int repeats) {
    trials.at->entry = entry, trials.at->last_call = -1;
    int status =
        api.resolve(own->entries[entry], self->tensors, own->inputs.count, &self->signature);
#ifndef _WIN32
    alarm(entry ? trials.patience : 0);
#endif
    double start = now();
    for (int i = 0; i < repeats && !status; i++)
        if (!(status = restore_bounds(self)))
            status = run_call(self);
    double taken = now() - start;
#ifndef _WIN32
    alarm(0);
#endif
    if (status)
        give_up_on_entry(api.error());
    return status ? -1 : taken / repeats;
}

static call with_outputs(const trial_case *own) {
    call self = {NULL, calloc((size_t)own->inputs.count + 1, sizeof *self.tensors), 0};
    if (!self.tensors)
        die(CANNOT_RUN, "out of memory");
    for (; self.count < own->inputs.count; self.count++)
        self.tensors[self.count] = own->inputs.tensors[self.count];
    check(add_outputs(&self, own->entries[0]));
    return self;
}

static void free_outputs(const trial_case *own, call *self) {
    self->count -= own->inputs.count;
    memmove(self->tensors, self->tensors + own->inputs.count,
            (size_t)self->count * sizeof *self->tensors);
    free_call(self);
}

static void compare(int layer, const DLTensor *actual, const DLTensor *wanted) {
    double error = difference(actual, wanted);
    if (error) {
        say("differs %d %d %d %d %d %.3g", trials.at->case_number, trials.at->entry, layer,
            wanted->dtype.code, wanted->dtype.bits, error < 1e30 ? error : 1e30);
        end_line();
    }
}

typedef struct {
    call tensors;
    message names; /* a pointer for each */
} kept_layers;

static int keep_layer(void *context, const tvmpack_layer *layer) {
    kept_layers *kept = context;
    const DLTensor *shown = &layer->tensor;
    if (shown->ndim > MAX_AXES)
        return 0;
    DLTensor *copy = add_tensor(&kept->tensors);
    copy->dtype = shown->dtype, copy->ndim = shown->ndim;
    for (int32_t axis = 0; axis < shown->ndim; axis++)
        copy->shape[axis] = shown->shape[axis];
    copy->data = memcpy(allocate(bytes_of(shown)), shown->data, (size_t)bytes_of(shown));
    put(&kept->names, &layer->name, sizeof layer->name);
    return 0;
}

/* The run goes on with the reference's values, so that only a faulty layer differs. */
static int compare_layer(void *context, const tvmpack_layer *layer) {
    const kept_layers *kept = context;
    const char *const *names = (const char *const *)(const void *)kept->names.bytes;
    const DLTensor *shown = &layer->tensor;
    for (int32_t step = 0; step < kept->tensors.count; step++) {
        int32_t i = (layer->index + step) % kept->tensors.count;
        const DLTensor *wanted = kept->tensors.tensors[i];
        if (strcmp(names[i], layer->name) ||
            memcmp(&wanted->dtype, &shown->dtype, sizeof shown->dtype))
            continue;
        compare(layer->index, shown, wanted);
        size_t bytes = (size_t)bytes_of(wanted);
        if (bytes_of(shown) != bytes || !memcmp(shown->data, wanted->data, bytes))
            return 0;
        memcpy(shown->data, wanted->data, bytes);
        return 1;
    }
    return 0;
}

static void note_call(void *times, int32_t position, double seconds) {
    trials.at->last_call = position;
    if (!times)
        return;
    message *sums = times;
    while (sums->at <= (size_t)position * sizeof seconds)
        put(sums, &(double){0}, sizeof seconds);
    ((double *)(void *)sums->bytes)[position] += seconds;
}

/* All entries write into the outputs that were made for the first. */
static void require_same_outputs(const trial_case *own, const char *name, const call *first) {
    const tvmpack_signature *entry;
    int32_t inputs = own->inputs.count;
    if (api.resolve(name, first->tensors, inputs, &entry))
        return; /* its run will say why */
    bool same = inputs + entry->output_count == first->count;
    for (int32_t i = inputs; same && i < first->count; i++) {
        int64_t shape[MAX_AXES];
        const DLTensor *made = first->tensors[i];
        same = entry->tensors[i].ndim == made->ndim &&
               !api.output_shape(name, first->tensors, inputs, i - inputs, shape) &&
               !memcmp(shape, made->shape, (size_t)made->ndim * sizeof *shape);
    }
    if (!same)
        die(CANNOT_RUN, "the plan is for another library; copy the whole folder again");
}

static void check_entries(const trial_case *own) {
    kept_layers kept = {0};
    call reference = with_outputs(own), self = with_outputs(own);
    for (int entry = 1; entry < own->entry_count; entry++)
        require_same_outputs(own, own->entries[entry], &reference);
    for (int entry = 0; entry < own->entry_count && trials.at->states[0] != FAILED; entry++) {
        if (entry && trials.at->states[entry] != UNCHECKED)
            continue;
        trials.at->entry = entry;
        open_afresh();
        api.set_trace(model, note_call, NULL);
        api.set_watch(model, entry ? compare_layer : keep_layer, &kept);
        for (int32_t i = own->inputs.count; i < self.count; i++)
            memset(self.tensors[i]->data, 0xff, (size_t)bytes_of(self.tensors[i]));
        double taken = run_entry_of(own, entry, entry ? &self : &reference, 1);
        if (taken < 0)
            continue;
        if (!entry)
            trials.patience = 2 + (unsigned)(30 * taken);
        for (int32_t i = own->inputs.count; entry && i < self.count; i++)
            compare(OUTPUTS, self.tensors[i], reference.tensors[i]);
        trials.at->states[entry] = CHECKED;
        say("checked %d %d", trials.at->case_number, entry);
        end_line();
    }
    api.set_watch(model, NULL, NULL);
    api.set_trace(model, NULL, NULL);
    free_outputs(own, &reference), free_outputs(own, &self);
    free_call(&kept.tensors), free(kept.names.bytes);
}

static void time_entry(const trial_case *own, int entry, call *self, double usual) {
    message *sums = &trials.sums;
    int repeats = usual < SHORTEST_SECONDS ? (int)(SHORTEST_SECONDS / (usual + 1e-6)) + 1 : 1;
    api.set_trace(model, trials.traced ? note_call : NULL, sums);
    if (usual < CACHED_SECONDS && run_entry_of(own, entry, self, 1) < 0)
        return;
    sums->at = 0;
    double taken = run_entry_of(own, entry, self, repeats);
    if (taken < 0)
        return;
    say("time %d %d %d %.0f", trials.at->case_number, entry, trials.at->pass, taken * 1e9);
    for (size_t i = 0; i < sums->at / sizeof(double); i++)
        say(" %.0f", ((double *)(void *)sums->bytes)[i] * 1e9 / repeats);
    end_line();
}

/* Each pass runs every entry once, so that all meet the same state of the machine. */
static void time_entries(const trial_case *own) {
    volatile progress *at = trials.at;
    call self = with_outputs(own);
    double deadline = now() + own->seconds, usual = 0;
    for (int i = 0; i < 2; i++)
        usual = run_entry_of(own, 0, &self, 1);
    for (; usual >= 0 && at->pass < MOST_PASSES; at->pass++) {
        if (at->pass >= trials.least_passes && at->pass % 2 == 0 && now() > deadline)
            break;
        for (int step = 0; step < own->entry_count; step++) {
            int entry = (at->pass % 4 < 2 ? step : own->entry_count - 1 - step) + at->pass;
            if (at->states[entry %= own->entry_count] == CHECKED)
                time_entry(own, entry, &self, usual);
        }
    }
    free_outputs(own, &self);
}

static bool takes_inputs(const trial_case *own) {
    const tvmpack_signature *entry;
    if (!api.resolve(own->entries[0], own->inputs.tensors, own->inputs.count, &entry))
        return true;
    give_up_on_entry(api.error());
    return false;
}

static void run_cases(void) {
    for (volatile progress *at = trials.at; at->case_number < trials.case_count;) {
        const trial_case *own = &trials.cases[at->case_number];
        if (at->states[0] != FAILED && takes_inputs(own)) {
            check_entries(own);
            say("machine %d %s", (int)api.threads(model), emulator());
            end_line();
        }
        if (own->seconds > 0 && at->states[0] != FAILED)
            time_entries(own);
        *at = (progress){.case_number = at->case_number + 1};
    }
    api.close(model);
    model = NULL;
}

#ifdef _WIN32
/* Without fork, a crash ends the results early. */
static void supervise_cases(void) {
    static progress at;
    trials.at = &at;
    run_cases();
}
#else
/* In a child, which is replaced whenever a candidate kills it. */
static void supervise_cases(void) {
    int sharing = MAP_SHARED | MAP_ANONYMOUS, status;
    void *shared = mmap(NULL, sizeof(progress), PROT_READ | PROT_WRITE, sharing, -1, 0);
    if ((trials.at = shared) == MAP_FAILED)
        die(CANNOT_RUN, "out of memory");
    signal(SIGCHLD, SIG_DFL), signal(SIGALRM, SIG_DFL);
    while (trials.at->case_number < trials.case_count) {
        pid_t child = fork();
        if (child == 0)
            run_cases(), _exit(0);
        if (child < 0 || waitpid(child, &status, 0) < 0)
            die(CANNOT_RUN, "cannot start a process: %s", strerror(errno));
        if (WIFEXITED(status) && WEXITSTATUS(status))
            exit(WEXITSTATUS(status));
        if (!WIFSIGNALED(status))
            continue;
        char reason[64];
        snprintf(reason, sizeof reason, "it crashed with signal %d", WTERMSIG(status));
        give_up_on_entry(WTERMSIG(status) == SIGALRM ? "it hung" : reason);
    }
}
#endif

static void follow_plan(message *plan) {
    char *heading = take_bytes(plan, (uint64_t)take_number(plan));
    trials.options = (open_options){.size = sizeof(open_options)};
    trials.options.threads = (int32_t)take_number(plan);
    trials.traced = take_number(plan);
    trials.least_passes = (int)take_number(plan);
    trials.case_count = (int)take_number(plan);
    require_intact(trials.case_count >= 0 && (size_t)trials.case_count < plan->size);
    trials.cases = allocate((uint64_t)trials.case_count * sizeof *trials.cases);
    for (trial_case *own = trials.cases; own < trials.cases + trials.case_count; own++) {
        *own = (trial_case){.seconds = (double)take_number(plan) * 1e-9};
        own->entry_count = (int)take_number(plan);
        require_intact(own->entry_count > 0 && own->entry_count <= MOST_ENTRIES);
        for (int entry = 0; entry < own->entry_count; entry++)
            own->entries[entry] = take_bytes(plan, (uint64_t)take_number(plan));
        for (int64_t left = take_number(plan); left > 0; left--)
            take_tensor(plan, add_tensor(&own->inputs), true);
    }
    put(&trials.line, heading, strlen(heading));
    end_line();
    supervise_cases();
    say("end");
    end_line();
}

/* The file "plan" beside the program is one of serve.c's messages. */
static int measure_by_hand(const char *program) {
    char folder[4096], path[sizeof folder + 8];
    snprintf(folder, sizeof folder, "%s", folder_of(program));
    snprintf(path, sizeof path, "%s/plan", folder);
    FILE *file = open_file(path, false);
    unsigned code;
    message plan;
    if (!file || !receive(file, &code, &plan))
        die(BAD_USAGE, "cannot read %s; copy the whole folder again", path);
    fclose(file);
    if (!(replies = take_output()))
        die(CANNOT_RUN, "there is no standard output");
    trials.params_path = load_bundle(folder);
    follow_plan(&plan);
    return 0;
}
