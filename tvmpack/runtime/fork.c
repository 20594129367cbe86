/* The library's process-wide locks. A fork waits for them, so that the child finds them free. */

/* Guards the making of the handle that other loaders share. Taken before the next. */
static tp_mutex tp_implicit_lock = TP_MUTEX_INIT;
/* The calls in progress on that handle. */
static atomic_int tp_implicit_calls;
/* Guards the shared params, their counts of users, and a handle's repair after a fork. */
static tp_mutex tp_shared_lock = TP_MUTEX_INIT;
/* Grows in each child, before it has a second thread. */
static unsigned tp_generation;

static void tp_before_fork(void) {
    tp_lock(&tp_implicit_lock);
    tp_lock(&tp_shared_lock);
}

static void tp_after_fork(void) {
    tp_unlock(&tp_shared_lock);
    tp_unlock(&tp_implicit_lock);
}

static void tp_after_fork_in_child(void) {
    tp_generation++;
    tp_implicit_calls = 0;
    tp_after_fork();
}

/* Unless it is 0, a child would wait for threads that it does not have, so nothing may be opened. */
static int tp_fork_error;

__attribute__((constructor)) static void tp_watch_forks(void) {
    tp_fork_error = tp_on_fork(tp_before_fork, tp_after_fork, tp_after_fork_in_child);
}
