/* The thread pool. Each thread starts on its own run of parts, which keeps its data in its cache
 * from one kernel to the next, and then takes parts from the end of the others' runs. The caller
 * works too, and never waits for a thread that has not begun. */

/* Workers stay awake this long, since waking one costs more than many kernels take. */
#define TP_SPIN_SECONDS 0.001

typedef void (*tp_task)(void *context, int32_t part, int32_t thread);
typedef struct tp_pool tp_pool;

typedef struct {
    /* The parts left: the next in the high half, the end in the low. */
    _Alignas(2 * TP_ALIGNMENT) atomic_uint queue;
    tp_pool *pool;
    pthread_t thread;
} tp_worker;

struct tp_pool {
    /* Read only after a part is claimed, so they cannot change meanwhile. */
    _Alignas(2 * TP_ALIGNMENT) tp_task task;
    void *context;
    atomic_uint epoch;
    atomic_int sleepers;
    atomic_bool stopping;
    int32_t threads, started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    _Alignas(2 * TP_ALIGNMENT) atomic_int unfinished;
    tp_worker workers[]; /* the first is the caller */
};

static double tp_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Returns true now and then, after letting another thread have the core. */
static bool tp_spin(unsigned *turns) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
    __asm__ volatile("yield");
#endif
    if (++*turns % 1024)
        return false;
    sched_yield();
    return true;
}

static int32_t tp_claim(tp_worker *from, bool own) {
    unsigned queue = atomic_load(&from->queue);
    while (queue >> 16 < (queue & 0xffff))
        if (atomic_compare_exchange_weak(&from->queue, &queue, own ? queue + 0x10000 : queue - 1))
            return (int32_t)(own ? queue >> 16 : (queue & 0xffff) - 1);
    return -1;
}

static void tp_work(tp_pool *pool, int32_t thread) {
    for (int32_t step = 0; step < pool->threads; step++) {
        tp_worker *from = &pool->workers[(thread + step) % pool->threads];
        for (int32_t part; (part = tp_claim(from, step == 0)) >= 0;) {
            pool->task(pool->context, part, thread);
            atomic_fetch_sub(&pool->unfinished, 1);
        }
    }
}

static void tp_await_epoch(tp_pool *pool, unsigned seen) {
    double deadline = 0;
    for (unsigned turns = 0; atomic_load(&pool->epoch) == seen;) {
        if (!tp_spin(&turns))
            continue;
        if (deadline == 0)
            deadline = tp_now() + TP_SPIN_SECONDS;
        if (tp_now() < deadline)
            continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        while (atomic_load(&pool->epoch) == seen)
            pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *tp_worker_main(void *argument) {
    tp_worker *self = argument;
    tp_pool *pool = self->pool;
    for (;;) {
        unsigned seen = atomic_load(&pool->epoch);
        if (atomic_load(&pool->stopping))
            return NULL;
        tp_work(pool, (int32_t)(self - pool->workers));
        tp_await_epoch(pool, seen);
    }
}

static void tp_wake(tp_pool *pool) {
    atomic_fetch_add(&pool->epoch, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void tp_stop_pool(tp_pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    tp_wake(pool);
    for (int32_t i = 1; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

static int tp_start_pool(int32_t threads, tp_pool **out) {
    size_t size = sizeof(tp_pool) + (size_t)threads * sizeof(tp_worker);
    void *memory;
    if (posix_memalign(&memory, _Alignof(tp_pool), size))
        return tp_fail(TVMPACK_NO_RESOURCES, "out of memory");
    tp_pool *pool = memset(memory, 0, size);
    pool->threads = threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);

    /* Signals are for the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        tp_worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if ((error = pthread_create(&worker->thread, NULL, tp_worker_main, worker)))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        tp_stop_pool(pool);
        return tp_fail(TVMPACK_NO_RESOURCES, "cannot start %d threads: %s; ask for fewer",
                       (int)threads, strerror(error));
    }
    *out = pool;
    return 0;
}

static void tp_run_parts(tp_pool *pool, tp_task task, void *context, int32_t parts) {
    pool->task = task, pool->context = context;
    atomic_store(&pool->unfinished, parts);
    unsigned count = (unsigned)parts, threads = (unsigned)pool->threads;
    for (unsigned i = 0; i < threads; i++) {
        unsigned start = (count * i + threads - 1) / threads;
        unsigned end = (count * (i + 1) + threads - 1) / threads;
        atomic_store(&pool->workers[i].queue, start << 16 | end);
    }
    tp_wake(pool);
    tp_work(pool, 0);
    for (unsigned turns = 0; atomic_load(&pool->unfinished);)
        tp_spin(&turns);
}
