/* Long use of a library. The arguments are a test's name, the library, and a count of rounds. */
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "loaded.h"

/* Enough work for several threads. */
#define MANY_ROWS 40000
#define THREADS 8
#define WARM_UP 24

static const char *path;
static long rounds;

static long count_files(const char *folder) {
    DIR *listing = opendir(folder);
    long count = -2;
    while (readdir(listing))
        count++;
    return closedir(listing), count;
}

/* The bytes of the process's mappings, or just those in memory. */
static long mapped_bytes(bool resident) {
    long pages[2];
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%ld %ld", &pages[0], &pages[1]) == 2);
    return fclose(file), pages[resident] * getpagesize();
}

/* The number of the next key, which is the lowest that is free. */
static long next_key(void) {
    pthread_key_t key;
    CHECK(!pthread_key_create(&key, NULL) && !pthread_key_delete(key));
    return key;
}

/* A thread stays listed for a moment after it has been joined. */
static long count_threads(long expected) {
    for (int tries = 0; tries < 1000 && count_files("/proc/self/task") > expected; tries++)
        usleep(1000);
    return count_files("/proc/self/task");
}

static long heap_bytes(void) { return (long)(mallinfo2().uordblks + mallinfo2().hblkhd); }

/* After some rounds have filled the C library's caches, the others may take nothing more. */
static void check_flat(void (*round)(long), long threads) {
    for (long i = 0; i < WARM_UP; i++)
        round(i);
    long heap = heap_bytes(), mapped = mapped_bytes(false), resident = mapped_bytes(true);
    long files = count_files("/proc/self/fd"), key = next_key();
    for (long i = 0; i < rounds; i++)
        round(i);
    heap = heap_bytes() - heap, mapped = mapped_bytes(false) - mapped;
    resident = mapped_bytes(true) - resident;
    printf("growth in bytes: heap %ld, mapped %ld, resident %ld", heap, mapped, resident);
    fflush(stdout);
    CHECK(count_files("/proc/self/fd") == files && next_key() == key);
#if !__has_feature(address_sanitizer) && !__has_feature(thread_sanitizer)
    CHECK(heap <= 1024 && mapped < 1 << 20 && resident < 1 << 20);
    CHECK(count_threads(threads) == threads);
#else
    (void)threads, (void)count_threads;
#endif
}

static first_model *opened(int32_t threads) {
    first_model *model;
    CHECK(!api.open(NULL, &(first_options){sizeof(first_options), .threads = threads}, &model));
    return model;
}

static void call_wrongly(first_model *model) {
    CHECK(api.run(model, "absent", NULL, 0) == TVMPACK_BAD_ARGUMENT && *api.error());
}

static first_model *shared;

/* Of any entry, some strided, some on the pool, some refused. */
static void call_once(first_model *model, long i, long large_every) {
    const char *entries[] = {"scale", "in_parallel", "scheduled"};
    if (i % 23 == 22)
        call_wrongly(model);
    else
        CHECK(!call(model, entries[i % 3], i % large_every ? i % 13 : MANY_ROWS, 4 + (i % 7 < 2), i));
}

static void one_call(long i) { call_once(shared, i, i < WARM_UP ? 2 : 5000); }

static void test_calls(void) {
    load(path);
    shared = opened(3);
    check_flat(one_call, 3);
    api.close(shared);
}

static void open_and_close(long i) {
    first_model *model = opened(3);
    CHECK(!call(model, "scheduled", 5, 4, i)); /* which starts the pool */
    call_once(model, i, 50);
    api.close(model);
}

static void test_opens(void) {
    load(path);
    check_flat(open_and_close, 1);
}

static pthread_barrier_t turn;

/* It outlives each library that it has used. */
static void *fail_in_each(void *) {
    while (pthread_barrier_wait(&turn), api.library) {
        call_wrongly(NULL);
        pthread_barrier_wait(&turn);
    }
    return NULL;
}

static void load_and_unload(long i) {
    load(path);
    open_and_close(i);
    CHECK(!call_as_tvm(i % 20 ? 3 : MANY_ROWS));
    pthread_barrier_wait(&turn), pthread_barrier_wait(&turn);
    unload(path);
}

static void check_child(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void test_loads(void) {
    pthread_t other;
    pthread_barrier_init(&turn, NULL, 2);
    CHECK(!pthread_create(&other, NULL, fail_in_each, NULL));
    check_flat(load_and_unload, 2);
    pthread_barrier_wait(&turn), pthread_join(other, NULL);
    /* No handler of a library that is gone may run. */
    pid_t child = fork();
    if (!child)
        _exit(0);
    check_child(child);
}

static void *use_own_and_shared(void *number) {
    first_model *own = opened(2);
    for (long i = 0; i < rounds; i++) {
        call_once(i % 2 ? own : shared, i / 2 + (long)number, 25);
        if (i % 16 == 0)
            CHECK(!call_as_tvm(3));
    }
    api.close(own);
    return NULL;
}

static void test_threads(void) {
    load(path);
    shared = opened(3);
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, use_own_and_shared, (void *)i));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    api.close(shared);
}

static atomic_int is_done;

static void *keep_busy(void *) {
    for (long i = 0; !is_done; i++) {
        call_once(shared, i, 2), open_and_close(i);
        CHECK(!call_as_tvm(3));
    }
    return NULL;
}

/* Each fork comes while another thread opens, calls or closes. */
static void test_forks(void) {
    load(path);
    shared = opened(3);
    pthread_t busy;
    CHECK(!pthread_create(&busy, NULL, keep_busy, NULL));
    for (long i = 0; i < rounds; i++) {
        pid_t child = fork();
        if (!child) {
            alarm(120);
            call_once(shared, i, 1), open_and_close(i);
            CHECK(!call_as_tvm(3));
            api.close(shared);
            _exit(0);
        }
        check_child(child);
    }
    is_done = true;
    pthread_join(busy, NULL);
    api.close(shared);
}

static double cpu_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* A round is a millisecond. */
static void test_idle(void) {
    load(path);
    shared = opened(THREADS);
    CHECK(!call(shared, "scale", MANY_ROWS, 4, 0) && count_files("/proc/self/task") >= THREADS);
    /* On a busy machine a worker may be late to start its last spin. */
    double used = 1;
    for (int tries = 0; tries < 5 && used > 0.001; tries++) {
        usleep(100000);
        double start = cpu_seconds();
        usleep((useconds_t)rounds * 1000);
        used = cpu_seconds() - start;
    }
    printf("%.0f microseconds of CPU time", used * 1e6);
    CHECK(used <= 0.001 && !call(shared, "scale", MANY_ROWS, 4, 0));
    api.close(shared);
}

int main(int count, char **arguments) {
    CHECK(count == 4);
    path = arguments[2], rounds = atol(arguments[3]);
    /* Otherwise each new thread may get an arena, and the heap's top moves up and down. */
    mallopt(M_ARENA_MAX, 1), mallopt(M_MMAP_THRESHOLD, 1 << 16);
#define TEST(name)                    \
    if (!strcmp(arguments[1], #name)) \
    return test_##name(), 0
    TEST(calls);
    TEST(opens);
    TEST(loads);
    TEST(threads);
    TEST(forks);
    TEST(idle);
    return 2;
}
