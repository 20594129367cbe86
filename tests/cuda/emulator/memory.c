/* Device memory. Each allocation starts as garbage and ends at a guard page, and no address is
 * used twice. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "mock.h"

enum { PAGE = 64 << 10, GUARD = 1 << 20 };

typedef struct allocation {
    struct allocation *next;
    char *pages, *start;
    size_t span, bytes;
    int device;
} allocation;
static allocation *allocations;

static allocation **holding(const char *memory, size_t bytes) {
    allocation **at = &allocations;
    while (*at && !(memory >= (*at)->start && memory + bytes <= (*at)->start + (*at)->bytes))
        at = &(*at)->next;
    return at;
}

static bool is_on_device(const char *memory, size_t bytes) {
    allocation *found = *holding(memory, bytes);
    return found && found->device == mock_device();
}

static bool is_allocation(const char *memory) {
    return *holding(memory, 1) && (*holding(memory, 1))->start == memory;
}

static char *reserve(char *place, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
    char *pages = mmap(place, bytes, PROT_NONE, flags, -1, 0);
    if (pages == MAP_FAILED)
        emu_fault("the host has no memory left");
    return pages;
}

int mock_allocate(char **memory, size_t bytes, size_t alignment) {
    REQUIRE(bytes, INVALID_VALUE);
    if (bytes > (size_t)mock.memory_limit || mock.bytes + (int64_t)bytes > mock.memory_limit)
        return OUT_OF_MEMORY;
    size_t padded = (bytes + alignment - 1) / alignment * alignment;
    size_t span = (padded + PAGE - 1) / PAGE * PAGE;
    char *pages = reserve(NULL, span + 2 * GUARD) + GUARD;
    mprotect(pages, span, PROT_READ | PROT_WRITE);
    memset(pages, EMU_GARBAGE, span);
    mprotect(pages, span, PROT_NONE);
    allocation *made = malloc(sizeof *made);
    *made = (allocation){allocations, pages, pages + span - padded, span, bytes, mock_device()};
    allocations = made, *memory = made->start;
    mock.bytes += (int64_t)bytes, mock.allocations++, mock.allocated++;
    return 0;
}

void mock_release(char *memory) {
    allocation **at = holding(memory, 1), *own = *at;
    mprotect(own->pages, own->span, PROT_READ);
    for (char *before = own->pages; before < own->start; before++)
        if (*before != EMU_GARBAGE)
            emu_fault("something has written before the start of an allocation");
    reserve(own->pages, own->span);
    mock.bytes -= (int64_t)own->bytes, mock.allocations--;
    *at = own->next;
    free(own);
}

void mock_open_memory(int device, bool open) {
    for (allocation *own = allocations; own; own = own->next)
        if (own->device == device)
            mprotect(own->pages, own->span, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

int cuMemAlloc_v2(char **memory, size_t bytes) {
    ENTER;
    REQUIRE(!mock_capture_forbids(), NOT_IN_CAPTURE);
    return mock_allocate(memory, bytes, 256);
}

int cuMemFree_v2(char *memory) {
    ENTER;
    REQUIRE(is_allocation(memory), INVALID_VALUE);
    mock_finish_device(mock_device());
    mock_release(memory);
    return 0;
}

typedef struct {
    char *to;
    const char *from; /* NULL if the bytes follow */
    size_t bytes;
    int value;
} transfer;

static void fill(void *data) {
    transfer *own = data;
    memset(own->to, own->value, own->bytes);
}

static void move(void *data) {
    transfer *own = data;
    memcpy(own->to, own->from ? own->from : (char *)(own + 1), own->bytes);
}

static void release(void *data) { mock_release(*(char **)data); }

/* A graph's memory keeps nothing from one launch to the next. */
int cuMemAllocAsync(char **memory, size_t bytes, void *stream) {
    ENTER;
    graph *capture = *mock_capture(stream);
    REQUIRE(!capture || capture->owned_count < 8, NOT_SUPPORTED);
    int error = mock_allocate(memory, bytes, 256);
    if (error || !capture)
        return error;
    capture->owned[capture->owned_count++] = *memory, capture->unreleased++;
    transfer spoil = {*memory, NULL, bytes, EMU_GARBAGE};
    return mock_enqueue(stream, mock_work(fill, &spoil, sizeof spoil));
}

int cuMemFreeAsync(char *memory, void *stream) {
    ENTER;
    REQUIRE(is_allocation(memory), INVALID_VALUE);
    graph *capture = *mock_capture(stream);
    if (!capture)
        return mock_enqueue(stream, mock_work(release, &memory, sizeof memory));
    REQUIRE(capture->unreleased && capture->owned[capture->owned_count - 1] == memory, INVALID_VALUE);
    capture->unreleased--;
    return 0;
}

/* On a page of its own, so that a kernel which writes to it after it is freed faults. */
int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    enum { MAPPED = 2 };
    ENTER;
    REQUIRE(bytes <= PAGE && flags == MAPPED, NOT_SUPPORTED);
    mprotect(*memory = reserve(NULL, PAGE), PAGE, PROT_READ | PROT_WRITE);
    memset(*memory, EMU_GARBAGE, bytes);
    mock.objects++;
    return 0;
}

int cuMemHostGetDevicePointer_v2(void **on_device, void *memory, unsigned flags) {
    ENTER;
    REQUIRE(!flags, INVALID_VALUE);
    *on_device = memory;
    return 0;
}

int cuMemFreeHost(char *memory) {
    ENTER;
    mock_finish_device(mock_device());
    reserve(memory, PAGE);
    mock.objects--;
    return 0;
}

/* Pageable memory is read before the call returns. */
int cuMemcpyHtoDAsync_v2(char *to, const void *from, size_t bytes, void *stream) {
    ENTER;
    REQUIRE(is_on_device(to, bytes), INVALID_VALUE);
    work *item = mock_work(move, NULL, sizeof(transfer) + bytes);
    memcpy(item->data, &(transfer){to, NULL, bytes, 0}, sizeof(transfer));
    memcpy(item->data + sizeof(transfer), from, bytes);
    return mock_enqueue(stream, item);
}

int cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t bytes, void *stream) {
    ENTER;
    REQUIRE(is_on_device(from, bytes), INVALID_VALUE);
    return mock_enqueue(stream, mock_work(move, &(transfer){to, from, bytes, 0}, sizeof(transfer)));
}

int cuMemsetD8Async(char *to, unsigned char value, size_t bytes, void *stream) {
    ENTER;
    REQUIRE(is_on_device(to, bytes), INVALID_VALUE);
    transfer own = {to, NULL, bytes, value};
    return mock_enqueue(stream, mock_work(fill, &own, sizeof own));
}
