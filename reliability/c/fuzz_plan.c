/* The body of a tuning plan, once it has passed its message's checksum. */
#define BUNDLE_TRIALS 1
#define _FILE_OFFSET_BITS 64
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* So that every run seems long enough, and a case's time is soon over. */
static int tick(struct timespec *time) {
    static time_t seconds;
    *time = (struct timespec){.tv_sec = ++seconds};
    return 0;
}

static void *noted(void *block);
static void *noted_zeros(size_t count, size_t size) { return noted(calloc(count, size)); }

/* The child's work is done in this process. */
#define fork() 0
#define _exit(code) longjmp(ended, -1)
#define alarm(seconds) (void)(seconds)
#define signal(number, handler) (void)0
#define clock_gettime(clock, time) tick(time)
#define calloc noted_zeros
#define mmap(address, size, ...) ((void)sharing, noted_zeros(1, size))
#include "fuzz_runner.h"

static void follow(content input) {
    message plan = {memcpy(allocate(input.size), input.bytes, input.size), input.size, 0};
    follow_plan(&plan);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    EXPECT(replies || (replies = (fopen)("/dev/null", "wb")));
    memset(&trials, 0, sizeof trials);
    trials.params_path = getenv("FUZZ_PARAMS");
    int code = run_to_end(follow, (content){bytes, size});
    EXPECT(code == 0 || code == -1 || code == CANNOT_RUN || code == BAD_USAGE);
    /* The first input must get to its end, or the others would try little. */
    EXPECT(code == -1 || !is_original(bytes, size));
    api.close(model);
    model = NULL;
    return 0;
}
