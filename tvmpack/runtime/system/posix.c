/* What Linux and macOS share of system.h. Their files define TP_CHANGE_TIME, TP_READ_AHEAD and
 * TP_IS_PRIVILEGED. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static tp_reason tp_explain(int error) {
    tp_reason reason;
    snprintf(reason.text, sizeof reason.text, "%s", strerror(error));
    return reason;
}

static bool tp_is_shortage(int error) { return error == ENOMEM || error == EMFILE || error == ENFILE; }

static double tp_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void tp_mutex_init(tp_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
static void tp_mutex_destroy(tp_mutex *mutex) { pthread_mutex_destroy(mutex); }
static void tp_lock(tp_mutex *mutex) { pthread_mutex_lock(mutex); }
static void tp_unlock(tp_mutex *mutex) { pthread_mutex_unlock(mutex); }
static void tp_condition_init(tp_condition *condition) { pthread_cond_init(condition, NULL); }
static void tp_condition_destroy(tp_condition *condition) { pthread_cond_destroy(condition); }
static void tp_condition_wait(tp_condition *condition, tp_mutex *mutex) {
    pthread_cond_wait(condition, mutex);
}
static void tp_condition_wake_all(tp_condition *condition) { pthread_cond_broadcast(condition); }

static void *tp_thread_main(void *self) {
    tp_thread *thread = self;
    thread->main(thread->argument);
    return NULL;
}

static int tp_thread_start(tp_thread *thread) {
    pthread_attr_t attributes;
    TP_TRY(pthread_attr_init(&attributes));
    /* musl gives a thread only 128 KB. */
    size_t stack = 0;
    pthread_attr_getstacksize(&attributes, &stack);
    if (stack < TP_LEAST_STACK)
        pthread_attr_setstacksize(&attributes, TP_LEAST_STACK);
    /* Signals are for the program's own threads, but its handlers must see a crash on this one. */
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
    sigset_t all, before;
    sigfillset(&all);
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++)
        sigdelset(&all, crashes[i]);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread->handle, &attributes, tp_thread_main, thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

static void tp_thread_join(tp_thread *thread) { pthread_join(thread->handle, NULL); }
static void tp_yield(void) { sched_yield(); }

static bool tp_key_make(tp_key *key, bool owns) {
    return pthread_key_create(key, owns ? free : NULL) == 0;
}
static void tp_key_drop(tp_key key) { pthread_key_delete(key); }
static void *tp_key_get(tp_key key) { return pthread_getspecific(key); }
static bool tp_key_set(tp_key key, void *value) { return pthread_setspecific(key, value) == 0; }

static void *tp_alloc_aligned(size_t alignment, size_t size) {
    void *memory;
    return posix_memalign(&memory, alignment, size ? size : 1) ? NULL : memory;
}
static void tp_free_aligned(void *memory) { free(memory); }

static void *tp_alloc_pages(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}
static void tp_free_pages(void *pages, size_t size) { munmap(pages, size); }

static int tp_file_open(const char *path, tp_file *file) {
    int handle = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (handle < 0)
        return errno;
    *file = (tp_file){.handle = handle};
    struct stat status;
    if (fstat(handle, &status) == 0 && S_ISREG(status.st_mode)) {
        file->size = (uint64_t)status.st_size;
        file->identity[0] = (uint64_t)status.st_dev;
        file->identity[1] = (uint64_t)status.st_ino;
        file->identity[2] = (uint64_t)status.TP_CHANGE_TIME.tv_sec;
        file->identity[3] = (uint64_t)status.TP_CHANGE_TIME.tv_nsec;
    }
    return 0;
}

static void tp_file_close(tp_file *file) { close(file->handle); }

static int tp_file_map(const tp_file *file, bool read_ahead, const void **bytes) {
    if (file->size > SIZE_MAX / 2)
        return ENOMEM;
    int flags = MAP_PRIVATE | (read_ahead ? TP_READ_AHEAD : 0);
    *bytes = mmap(NULL, (size_t)file->size, PROT_READ, flags, file->handle, 0);
    return *bytes == MAP_FAILED ? errno : 0;
}

static void tp_file_unmap(const void *bytes, size_t size) { munmap((void *)bytes, size); }

static void tp_file_publish(char *path, const void *bytes, size_t size) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/')
        *slash = 0, mkdir(path, 0777);
    char partial[4096];
    if (snprintf(partial, sizeof partial, "%s.%ld-%p", path, (long)getpid(), bytes) >=
        (int)sizeof partial)
        return;
    int handle = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (handle < 0)
        return;
    size_t done = 0;
    for (ssize_t step; done < size && (step = write(handle, (char *)bytes + done, size - done)) > 0;)
        done += (size_t)step;
    if (close(handle) || done < size || rename(partial, path))
        unlink(partial);
}

static char *tp_environment(const char *name) {
    const char *value = TP_IS_PRIVILEGED ? NULL : getenv(name);
    return value && *value ? strdup(value) : NULL;
}

static char *tp_own_folder(void) {
    Dl_info library;
    bool known = dladdr(&tp_library, &library) && library.dli_fname;
    char *path = known ? realpath(library.dli_fname, NULL) : NULL;
    if (path)
        strrchr(path, '/')[1] = 0;
    return path;
}

static bool tp_stay_loaded_for_threads(void) { return false; }

static void *tp_shared_library_open(const char *name, bool only_if_loaded) {
    return dlopen(name, RTLD_LAZY | RTLD_LOCAL | (only_if_loaded ? RTLD_NOLOAD : 0));
}

static tp_reason tp_shared_library_failure(void) {
    tp_reason reason;
    const char *text = dlerror();
    snprintf(reason.text, sizeof reason.text, "%s", text ? text : "not found");
    return reason;
}

static void tp_shared_library_close(void *library) {
    if (library)
        dlclose(library);
}

static tp_function tp_shared_library_find(void *library, const char *symbol) {
    void *found = dlsym(library ? library : RTLD_DEFAULT, symbol);
    tp_function function;
    memcpy(&function, &found, sizeof function);
    return function;
}
