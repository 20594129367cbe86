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
    tp_thread thread;
} tp_worker;

struct tp_pool {
    /* Read only after a part is claimed, so they cannot change meanwhile. */
    _Alignas(2 * TP_ALIGNMENT) tp_task task;
    void *context;
    atomic_uint epoch;
    atomic_int sleepers;
    atomic_int stopping;
    int32_t threads, started;
    tp_mutex lock;
    tp_condition wake;
    _Alignas(2 * TP_ALIGNMENT) atomic_int unfinished;
    tp_worker workers[]; /* the first is the caller */
};

/* Returns true now and then, after letting another thread have the core. */
static bool tp_spin(unsigned *turns) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
    __asm__ volatile("yield");
#elif defined(__riscv)
    __asm__ volatile(".4byte 0x0100000f"); /* pause, which older assemblers do not know */
#endif
    if (++*turns % 1024)
        return false;
    tp_yield();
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
        tp_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        while (atomic_load(&pool->epoch) == seen)
            tp_condition_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        tp_unlock(&pool->lock);
    }
}

static void tp_worker_main(void *argument) {
    tp_worker *self = argument;
    tp_pool *pool = self->pool;
    for (;;) {
        unsigned seen = atomic_load(&pool->epoch);
        if (atomic_load(&pool->stopping))
            return;
        tp_work(pool, (int32_t)(self - pool->workers));
        tp_await_epoch(pool, seen);
    }
}

static void tp_wake(tp_pool *pool) {
    atomic_fetch_add(&pool->epoch, 1);
    if (atomic_load(&pool->sleepers)) {
        tp_lock(&pool->lock);
        tp_condition_wake_all(&pool->wake);
        tp_unlock(&pool->lock);
    }
}

static void tp_stop_pool(tp_pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    tp_wake(pool);
    for (int32_t i = 1; i < pool->started; i++)
        tp_thread_join(&pool->workers[i].thread);
    tp_condition_destroy(&pool->wake);
    tp_mutex_destroy(&pool->lock);
    tp_free_aligned(pool);
}

static int tp_start_pool(int32_t threads, tp_pool **out) {
    size_t size = sizeof(tp_pool) + (size_t)threads * sizeof(tp_worker);
    void *memory = tp_alloc_aligned(_Alignof(tp_pool), size);
    if (!memory)
        return tp_fail(TVMPACK_NO_RESOURCES, "out of memory");
    tp_pool *pool = memset(memory, 0, size);
    pool->threads = threads;
    tp_mutex_init(&pool->lock);
    tp_condition_init(&pool->wake);

    int error = 0;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        tp_worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        worker->thread = (tp_thread){.main = tp_worker_main, .argument = worker};
        if ((error = tp_thread_start(&worker->thread)))
            break;
    }
    if (error) {
        tp_stop_pool(pool);
        return tp_fail(TVMPACK_NO_RESOURCES, "cannot start %d threads: %s; ask for fewer",
                       (int)threads, tp_explain(error).text);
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
