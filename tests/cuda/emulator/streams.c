/* Streams and events. A wait runs only what it must. A wait for the whole GPU lets the streams take
 * turns, so calls that should have been ordered get mixed. */
#include <stdlib.h>
#include <string.h>

#include "mock.h"

typedef struct stream {
    struct stream *next;
    work *first, *last;
    int64_t given, done;
    graph *capture;
    int device;
    bool destroyed;
} stream;

typedef struct {
    stream *on; /* NULL until it is recorded */
    int64_t after;
    bool timed;
} event;

enum { NON_BLOCKING = 1, NO_TIMING = 2 };
static stream defaults[MOCK_DEVICES] = {{.next = &defaults[1]}, {.device = 1}};
/* Destroyed ones stay, since events may name them. */
static stream *streams = defaults;

static stream *named(void *handle) {
    return (uintptr_t)handle <= 2 ? &defaults[mock_device()] : handle;
}

graph **mock_capture(void *handle) { return &named(handle)->capture; }

work *mock_work(void (*run)(void *), const void *data, size_t size) {
    work *item = calloc(1, sizeof *item + size);
    item->run = run, item->size = size;
    if (data)
        memcpy(item->data, data, size);
    return item;
}

int mock_enqueue(void *handle, work *item) {
    stream *own = named(handle);
    if (own->destroyed || own->device != mock_device()) {
        free(item);
        return mock_refuse(INVALID_HANDLE, "work", "a live stream of the current context");
    }
    work **first = own->capture ? &own->capture->first : &own->first;
    work **last = own->capture ? &own->capture->last : &own->last;
    *(*first ? &(*last)->next : first) = item;
    *last = item;
    own->given += !own->capture;
    return 0;
}

static void run_until(stream *own, int64_t count);

static void reach(void *data) {
    event *awaited = data;
    if (awaited->on)
        run_until(awaited->on, awaited->after);
}

static void run_until(stream *own, int64_t count) {
    while (own->done < count) {
        work *item = own->first;
        own->first = item->next, own->done++;
        mock_open_memory(own->device, true);
        item->run(item->data);
        mock_open_memory(own->device, false);
        free(item);
    }
}

void mock_finish_device(int device) {
    mock.waits++;
    for (bool busy = true; busy;) {
        busy = false;
        for (stream *own = streams; own; own = own->next)
            if (own->device == device && own->first)
                run_until(own, own->done + 1), busy = true;
    }
}

int cuCtxSynchronize(void) {
    ENTER;
    mock_finish_device(mock_device());
    return 0;
}

int cuStreamCreate(stream **made, unsigned flags) {
    ENTER;
    REQUIRE(flags == NON_BLOCKING, NOT_SUPPORTED);
    *made = malloc(sizeof **made);
    **made = (stream){.next = streams, .device = mock_device()};
    streams = *made, mock.objects++;
    return 0;
}

int cuStreamDestroy_v2(stream *own) {
    ENTER;
    REQUIRE(!own->destroyed && !own->capture, INVALID_HANDLE);
    own->destroyed = true, mock.objects--;
    return 0;
}

int cuStreamQuery(void *handle) {
    ENTER;
    return named(handle)->first ? NOT_READY : 0;
}

int cuStreamSynchronize(void *handle) {
    ENTER;
    stream *own = named(handle);
    REQUIRE(!own->destroyed, INVALID_HANDLE);
    REQUIRE(!own->capture, NOT_IN_CAPTURE);
    mock.waits++;
    run_until(own, own->given);
    return 0;
}

int cuStreamWaitEvent(void *handle, event *awaited, unsigned flags) {
    ENTER;
    REQUIRE(!flags && !named(handle)->capture, NOT_IN_CAPTURE);
    return mock_enqueue(handle, mock_work(reach, awaited, sizeof *awaited));
}

int cuEventCreate(event **made, unsigned flags) {
    ENTER;
    *made = calloc(1, sizeof **made);
    (*made)->timed = !(flags & NO_TIMING), mock.objects++;
    return 0;
}

int cuEventDestroy_v2(event *own) {
    ENTER;
    free(own), mock.objects--;
    return 0;
}

int cuEventRecord(event *own, void *handle) {
    ENTER;
    stream *on = named(handle);
    REQUIRE(!on->destroyed && on->device == mock_device(), INVALID_HANDLE);
    REQUIRE(!on->capture, NOT_IN_CAPTURE);
    own->on = on, own->after = on->given;
    return 0;
}

int cuEventSynchronize(event *own) {
    ENTER;
    mock.waits++;
    reach(own);
    return 0;
}

/* Each piece of work takes a millisecond. */
int cuEventElapsedTime(float *milliseconds, event *start, event *end) {
    ENTER;
    REQUIRE(start->timed && end->timed && start->on && start->on == end->on, INVALID_HANDLE);
    REQUIRE(end->on->done >= end->after, NOT_READY);
    *milliseconds = (float)(end->after - start->after);
    return 0;
}
