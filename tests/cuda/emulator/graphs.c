/* Capturing a stream's work, and replaying it. A node is its `work`, and a replay is a copy. */
#include <stdlib.h>

#include "mock.h"

enum { GLOBAL = 0, RELAXED = 2 };
static graph *strict_capture;
static _Thread_local int own_mode = GLOBAL;

bool mock_capture_forbids(void) { return strict_capture && own_mode != RELAXED; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = own_mode;
    own_mode = *mode, *mode = previous;
    return 0;
}

int cuStreamIsCapturing(void *stream, int *capturing) {
    ENTER;
    *capturing = *mock_capture(stream) != NULL;
    return 0;
}

int cuStreamBeginCapture_v2(void *stream, int mode) {
    ENTER;
    REQUIRE((uintptr_t)stream > 2 && !*mock_capture(stream), NOT_IN_CAPTURE);
    graph *made = *mock_capture(stream) = calloc(1, sizeof *made);
    strict_capture = mode == GLOBAL ? made : strict_capture;
    mock.captures++, mock.objects++;
    return 0;
}

int cuStreamEndCapture(void *stream, graph **made) {
    ENTER;
    REQUIRE(*mock_capture(stream), INVALID_VALUE);
    *made = *mock_capture(stream), *mock_capture(stream) = NULL;
    strict_capture = strict_capture == *made ? NULL : strict_capture;
    REQUIRE(!(*made)->unreleased, INVALID_VALUE);
    return 0;
}

static int describe_capture(void *stream, int *state, work ***newest, size_t *count) {
    graph *capture = *mock_capture(stream);
    if ((*state = capture != NULL))
        *newest = &capture->last, *count = capture->last != NULL;
    return 0;
}

int cuStreamGetCaptureInfo_v2(void *stream, int *state, uint64_t *id, graph **whole, work ***newest,
                              size_t *count) {
    ENTER;
    REQUIRE(!id && !whole, NOT_SUPPORTED);
    return describe_capture(stream, state, newest, count);
}

int cuStreamGetCaptureInfo_v3(void *stream, int *state, uint64_t *id, graph **whole, work ***newest,
                              void **edges, size_t *count) {
    ENTER;
    REQUIRE(!id && !whole && mock.version >= 12030, NOT_SUPPORTED);
    *edges = NULL;
    return describe_capture(stream, state, newest, count);
}

int cuGraphInstantiateWithFlags(graph **replay, graph *captured, unsigned long long flags) {
    ENTER;
    REQUIRE(!flags, NOT_SUPPORTED);
    work **next = &(*replay = calloc(1, sizeof **replay))->first;
    for (work *node = captured->first; node; node = node->next, next = &(*next)->next)
        (*next = mock_work(node->run, node->data, node->size))->origin = node;
    mock.objects++, mock.replays++;
    return 0;
}

/* Launches that are already enqueued keep the old arguments. */
int cuGraphExecKernelNodeSetParams(graph *replay, work *node, const launch *given) {
    ENTER;
    work **at = &replay->first, *item;
    while (*at && (*at)->origin != node)
        at = &(*at)->next;
    REQUIRE(*at, INVALID_VALUE);
    int error = mock_kernel_work(given, &item);
    if (error)
        return error;
    if (item->run != node->run)
        emu_fault("a node that is no kernel of ours is updated");
    item->next = (*at)->next, item->origin = node;
    free(*at), *at = item, mock.updates++;
    return 0;
}

int cuGraphLaunch(graph *replay, void *stream) {
    ENTER;
    int error = 0;
    for (work *node = replay->first; node && !error; node = node->next)
        error = mock_enqueue(stream, mock_work(node->run, node->data, node->size));
    mock.graph_launches++;
    return error;
}

static int destroy(graph *own) {
    for (work *node = own->first, *next; node; node = next)
        next = node->next, free(node);
    for (int i = 0; i < own->owned_count; i++)
        mock_release(own->owned[i]);
    free(own), mock.objects--;
    return 0;
}

int cuGraphExecDestroy(graph *replay) {
    ENTER;
    mock.replays--;
    return destroy(replay);
}

int cuGraphDestroy(graph *captured) {
    ENTER;
    return destroy(captured);
}
