/* Runs a grid, with a fiber for each thread of a block. A warp runs as far ahead of the others as
 * the barriers let it, and the order of blocks and warps varies, so a missing barrier shows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "device.h"

enum { MAX_THREADS = 1024, MAX_COPIES = 512, STACK = 256 << 10, GUARD = 256 << 10 };
enum { MAX_SHARED = 256 << 10 };

/* For the compiler's own setjmp. swapcontext makes a system call for each switch, and libc's longjmp
 * upsets fortified and sanitized programs. */
typedef void *place[5];

typedef struct {
    char *to, data[16];
    int bytes, group;
} copy;

typedef struct {
    place paused;
    enum { RUNNABLE, IN_WARP, AT_BARRIER, DONE } state;
    void (*instruction)(void **requests);
    void *request;
    copy *copies;
    int copy_count, group;
} fiber;

dim3 threadIdx, blockIdx, blockDim, gridDim;
static fiber fibers[MAX_THREADS];
static place scheduler;
static const emu_kernel *running;
static void **running_arguments;
static char *shared, *shared_end;
static bool votes, outcome;
/* In turn NaNs, which survive a product with zero, and numbers, which no kernel notices. */
static int poison;

void emu_fault(const char *what) {
    fprintf(stderr, "emulated GPU: %s (block %u,%u, thread %u)\n", what, blockIdx.x, blockIdx.y,
            threadIdx.x);
    abort();
}

static char *guarded(size_t bytes) {
    char *all = mmap(NULL, bytes + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED || mprotect(all + GUARD, bytes, PROT_READ | PROT_WRITE))
        emu_fault("the host has no memory left");
    return all + GUARD;
}

__attribute__((noipa)) static void go_to(place there) { __builtin_longjmp(there, 1); }

static void pause_as(int state) {
    fibers[threadIdx.x].state = state;
    if (!__builtin_setjmp(fibers[threadIdx.x].paused))
        go_to(scheduler);
}

static void serve(void) {
    for (;;) {
        running->call(running_arguments);
        pause_as(DONE);
    }
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler))
        return;
    fiber *own = &fibers[threadIdx.x];
    if (own->copies)
        go_to(own->paused);
    static ucontext_t start;
    own->copies = malloc(MAX_COPIES * sizeof(copy));
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = guarded(STACK), .ss_size = STACK};
    makecontext(&start, serve, 0);
    setcontext(&start);
}

/* Until each lane is at a barrier or done. Returns whether some are at a barrier. */
static bool run_warp(unsigned first, unsigned backwards) {
    for (;;) {
        void *requests[32] = {0}, (*instruction)(void **) = NULL;
        bool at_barrier = false;
        for (unsigned turn = 0; turn < 32; turn++) {
            unsigned lane = backwards ? 31 - turn : turn;
            fiber *own = &fibers[first + lane];
            if (first + lane >= blockDim.x || own->state == DONE)
                continue;
            if (own->state != AT_BARRIER)
                resume(first + lane);
            at_barrier |= own->state == AT_BARRIER;
            if (own->state != IN_WARP)
                continue;
            if (instruction && instruction != own->instruction)
                emu_fault("a warp's lanes are at different collective instructions");
            instruction = own->instruction, requests[lane] = own->request;
        }
        if (!instruction)
            return at_barrier;
        if (at_barrier)
            emu_fault("a warp is partly at a barrier and partly at a collective instruction");
        instruction(requests);
    }
}

static void run_block(unsigned backwards) {
    memset(shared, poison, (size_t)(shared_end - shared));
    for (unsigned i = 0; i < blockDim.x; i++)
        fibers[i].state = RUNNABLE, fibers[i].copy_count = fibers[i].group = 0;
    unsigned warps = (blockDim.x + 31) / 32;
    for (bool waiting = true; waiting;) {
        waiting = votes = false;
        for (unsigned turn = 0; turn < warps; turn++)
            waiting |= run_warp(32 * (backwards ? warps - 1 - turn : turn), backwards);
        outcome = votes;
        for (unsigned i = 0; i < blockDim.x; i++)
            if (fibers[i].state == AT_BARRIER)
                fibers[i].state = RUNNABLE;
    }
}

void emu_run_grid(const emu_kernel *kernel, void **arguments, dim3 grid, dim3 block, size_t bytes) {
    static size_t grids;
    if (!shared_end)
        shared_end = guarded(MAX_SHARED) + MAX_SHARED;
    shared = shared_end - (bytes + 15) / 16 * 16;
    running = kernel, running_arguments = arguments, gridDim = grid, blockDim = block;
    size_t count = (size_t)grid.x * grid.y, start = ++grids * 7919;
    for (size_t turn = 0; turn < count; turn++) {
        size_t number = (start + turn) % count;
        blockIdx = (dim3){(unsigned)(number % grid.x), (unsigned)(number / grid.x), 0};
        poison = (grids + turn) % 3 ? EMU_GARBAGE : 0xff;
        run_block((grids + turn) % 2);
    }
}

char *emu_shared_memory(void) { return shared; }

bool emu_barrier(bool vote) {
    votes |= vote;
    pause_as(AT_BARRIER);
    return outcome;
}

void emu_collective(void (*instruction)(void **), void *request) {
    fibers[threadIdx.x].instruction = instruction, fibers[threadIdx.x].request = request;
    pause_as(IN_WARP);
}

/* It may land at any time up to its wait: so the old bytes go now, and the new ones come then. */
void emu_copy_async(void *to, const void *from, int bytes, bool present) {
    fiber *own = &fibers[threadIdx.x];
    if ((size_t)to % bytes || (present && (size_t)from % bytes))
        emu_fault("an asynchronous copy is misaligned");
    if ((char *)to < shared || (char *)to + bytes > shared_end)
        emu_fault("an asynchronous copy goes outside shared memory");
    if (own->copy_count == MAX_COPIES)
        emu_fault("too many asynchronous copies are in flight");
    copy *next = &own->copies[own->copy_count++];
    *next = (copy){.to = to, .bytes = bytes, .group = own->group};
    if (present)
        memcpy(next->data, from, (size_t)bytes);
    memset(to, poison, (size_t)bytes);
}

void emu_commit_copies(void) { fibers[threadIdx.x].group++; }

void emu_await_copies(int pending) {
    fiber *own = &fibers[threadIdx.x];
    copy *next = own->copies, *end = next + own->copy_count;
    for (; next < end && next->group < own->group - pending; next++)
        memcpy(next->to, next->data, (size_t)next->bytes);
    own->copy_count = (int)(end - next);
    memmove(own->copies, next, (size_t)own->copy_count * sizeof *next);
}
