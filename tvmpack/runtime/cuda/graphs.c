/* CUDA graphs: an entry's launches are captured once for each set of sizes, and then replayed.
 * When the caller's tensors have moved, the entry's code runs again, and in place of launching
 * kernels it updates those whose arguments differ. */

#define TP_MAX_GRAPHS 32
/* Capturing costs several plain runs, so a graph gives way only once it has lain idle this long. */
#define TP_IDLE_CALLS 256

typedef struct {
    const tp_entry *entry; /* NULL while the place is free */
    int64_t d[TP_MAX_SYMBOLS];
    void *io[TP_MAX_TENSORS];
    bool pinned[TP_MAX_TENSORS]; /* given to a vendor's kernels, which we cannot update */
    uint64_t last_call;
    void *graph, *replay; /* without `replay` the entry runs plainly */
    void **words;         /* for each launch, its node, its function and then its tensors */
    size_t word_count, word_room;
    bool calls_vendor;
} tp_graph;

struct tp_graphs {
    tp_graph all[TP_MAX_GRAPHS];
    uint64_t calls;
    tp_graph *capturing, *updating;
    size_t next_word;
};

static int tp_open_graphs(tp_queue *queue) {
    queue->graphs = calloc(1, sizeof *queue->graphs);
    return queue->graphs ? 0 : tp_out_of_memory();
}

static void tp_drop_graph(tp_graph *graph) {
    if (graph->replay)
        tp_cu.drop_replay(graph->replay);
    if (graph->graph)
        tp_cu.drop_graph(graph->graph);
    free(graph->words);
    *graph = (tp_graph){.entry = NULL};
}

static void tp_forget_graphs(tp_queue *queue) {
    for (int i = 0; queue->graphs && i < TP_MAX_GRAPHS; i++)
        tp_drop_graph(&queue->graphs->all[i]);
}

static int32_t tp_tensor_count(const tp_entry *entry) {
    return entry->signature.input_count + entry->signature.output_count;
}

static int tp_note_launch(tp_queue *queue, const tp_cu_kernel_node *kernel, int32_t tensors) {
    tp_graph *graph = queue->graphs->capturing;
    int state;
    void **newest = NULL, *edges;
    size_t count = 0, wanted = graph->word_count + 2 + (size_t)tensors;
    int result = tp_cu_version >= 12030
                     ? tp_cu.capture_edges(queue->stream, &state, NULL, NULL, &newest, &edges, &count)
                     : tp_cu.capture_info(queue->stream, &state, NULL, NULL, &newest, &count);
    if (result || count != 1)
        return tp_fail(TVMPACK_BAD_DEVICE, "a captured kernel has no node");
    if (wanted > graph->word_room) {
        void **words = realloc(graph->words, 2 * wanted * sizeof *words);
        if (!words)
            return tp_out_of_memory();
        graph->words = words, graph->word_room = 2 * wanted;
    }
    graph->words[graph->word_count++] = newest[0];
    graph->words[graph->word_count++] = kernel->function;
    for (int32_t i = 0; i < tensors; i++)
        graph->words[graph->word_count++] = *(void **)kernel->arguments[i];
    return 0;
}

/* A tensor that is aligned otherwise may have brought another function. If only one of the two
 * needs its operands padded first, the graph has the wrong nodes. */
static int tp_update_launch(tp_queue *queue, const tp_cu_kernel_node *kernel, int32_t tensors) {
    tp_graphs *graphs = queue->graphs;
    void **words = graphs->updating->words + graphs->next_word;
    void *pad = queue->device->functions[TP_PAD_FUNCTION];
    if ((words[1] == pad) != (kernel->function == pad))
        return tp_fail(TVMPACK_BAD_DEVICE, "a graph no longer fits its tensors");
    graphs->next_word += 2 + (size_t)tensors;
    bool moved = false;
    for (int32_t i = 0; i < tensors; i++) {
        moved |= words[2 + i] != *(void **)kernel->arguments[i];
        words[2 + i] = *(void **)kernel->arguments[i];
    }
    if (moved)
        TP_CU(update_node(graphs->updating->replay, words[0], kernel), "updating a graph");
    return 0;
}

static int tp_submit(tp_queue *queue, const tp_cu_kernel_node *kernel, int32_t tensor_count) {
    tp_graphs *graphs = queue->graphs;
    if (graphs && graphs->updating)
        return tp_update_launch(queue, kernel, tensor_count);
    TP_TRY(tp_launch_now(queue, kernel));
    return graphs && graphs->capturing ? tp_note_launch(queue, kernel, tensor_count) : 0;
}

static bool tp_reaches_vendor(tp_run *run, const tp_vendor_call *call) {
    tp_graphs *graphs = run->model->queue->graphs;
    tp_graph *graph = graphs ? graphs->capturing : NULL;
    for (int32_t i = 0; graph && i < tp_tensor_count(graph->entry); i++)
        for (int side = 0; side < 3; side++)
            graph->pinned[i] |= run->io[i] == call->tensors[side];
    if (graph)
        graph->calls_vendor = true;
    return !graphs || !graphs->updating;
}

/* A failure leaves the graph without `replay`. If it lasts, the plain run then reports it. */
static void tp_capture(tp_queue *queue, tp_graph *graph, const tp_entry *entry, tp_run *run) {
    tp_drop_graph(graph);
    graph->entry = entry;
    memcpy(graph->d, run->d, sizeof graph->d);
    memcpy(graph->io, run->io, sizeof graph->io);
    /* The caller's stream may be the default one, which cannot capture. */
    void *callers = queue->stream;
    if (tp_cu.begin_capture(queue->own_stream, TP_CU_RELAXED_CAPTURE))
        return;
    queue->stream = queue->own_stream, queue->graphs->capturing = graph;
    int status = entry->run(run);
    queue->stream = callers, queue->graphs->capturing = NULL;
    if (tp_cu.end_capture(queue->own_stream, &graph->graph))
        graph->graph = NULL;
    /* One kernel starts sooner by itself, unless a vendor's code must choose it first. */
    bool gains = run->calls_done > 1 || graph->calls_vendor;
    if (status || !graph->graph || !gains || tp_cu.instantiate(&graph->replay, graph->graph, 0))
        graph->replay = NULL;
}

static bool tp_graph_suits(const tp_graph *graph, const tp_entry *entry, const tp_run *run) {
    if (graph->entry != entry || memcmp(graph->d, run->d, sizeof graph->d))
        return false;
    for (int32_t i = 0; i < tp_tensor_count(entry); i++)
        if (graph->pinned[i] && graph->io[i] != run->io[i])
            return false;
    return true;
}

static tp_graph *tp_graph_for(tp_queue *queue, const tp_entry *entry, tp_run *run) {
    tp_graphs *graphs = queue->graphs;
    tp_graph *oldest = graphs->all;
    for (tp_graph *graph = graphs->all; graph < graphs->all + TP_MAX_GRAPHS; graph++) {
        if (tp_graph_suits(graph, entry, run))
            return graph;
        if (graph->last_call < oldest->last_call)
            oldest = graph;
    }
    if (oldest->entry && graphs->calls - oldest->last_call < TP_IDLE_CALLS)
        return NULL;
    tp_capture(queue, oldest, entry, run);
    return oldest;
}

static int tp_queue_run(tp_queue *queue, const tp_entry *entry, tp_run *run, bool plainly) {
    tp_graphs *graphs = queue->graphs;
    if (!graphs || plainly || queue->in_callers_capture)
        return entry->run(run);
    graphs->calls++;
    tp_graph *graph = tp_graph_for(queue, entry, run);
    if (graph)
        graph->last_call = graphs->calls;
    if (!graph || !graph->replay)
        return entry->run(run);
    if (memcmp(graph->io, run->io, sizeof graph->io)) {
        graphs->updating = graph, graphs->next_word = 0;
        int status = entry->run(run);
        graphs->updating = NULL;
        memcpy(graph->io, run->io, sizeof graph->io);
        if (status) {
            tp_drop_graph(graph);
            return entry->run(run);
        }
    }
    return tp_cu_check(tp_cu.launch_graph(graph->replay, queue->stream), "replaying a graph");
}
