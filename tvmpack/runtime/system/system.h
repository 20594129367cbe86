/* All that the runtime asks of an operating system. Each has one file here that defines it; those
 * of Linux (with Android) and macOS share posix.c. Text is UTF-8. Functions that return int give
 * 0, or an error for `tp_explain`.
 *
 * The system's header gives the types tp_mutex, tp_condition, tp_key, tp_thread_handle and
 * tp_file_handle, and these macros:
 *
 *   TP_EXPORT              marks a symbol of the shared library's interface
 *   TP_MERGED              marks a variable that other objects may define too
 *   TP_PRINTF              the kind of format that snprintf takes
 *   TP_MUTEX_INIT          a free mutex
 *   TP_LIBRARY_FILE(name)  the file name of a shared library
 *   TP_OPENCL_LIBRARIES    the files that may be OpenCL's, the likeliest first
 */
#if defined(_WIN32)
#include "win32.h"
#define TP_SYSTEM_SOURCE "system/windows.c"
#elif defined(__APPLE__)
#include "posix.h"
#define TP_LIBRARY_FILE(name) "lib" name ".dylib"
#define TP_OPENCL_LIBRARIES "/System/Library/Frameworks/OpenCL.framework/OpenCL"
#define TP_SYSTEM_SOURCE "system/macos.c"
#else
#include "posix.h"
#define TP_LIBRARY_FILE(name) "lib" name ".so"
#ifdef __ANDROID__
#define TP_OPENCL_LIBRARIES \
    "libOpenCL.so", "libOpenCL-pixel.so", "/vendor/lib64/libOpenCL.so", "libGLES_mali.so"
#else
#define TP_OPENCL_LIBRARIES "libOpenCL.so.1", "libOpenCL.so", "libmali.so"
#endif
#define TP_SYSTEM_SOURCE "system/linux.c"
#endif

typedef struct {
    char text[256];
} tp_reason;
static tp_reason tp_explain(int error);
/* Whether it says that memory or descriptors have run out. */
static bool tp_is_shortage(int error);

/* Seconds, on a clock that never goes back. */
TP_OPTIONAL static double tp_now(void);

/* The cores that this process may use. */
TP_OPTIONAL static int64_t tp_allowed_cores(void);
/* Beyond x86-64: the CPU's features, as the bits of Linux's AT_HWCAP, AT_HWCAP2 and, on RISC-V,
 * of hwprobe's extensions. Those that the system cannot tell are set. */
TP_OPTIONAL static void tp_capabilities(uint64_t *words);
/* Whether AVX-512 works although the system does not yet save its registers. */
TP_OPTIONAL static bool tp_enables_avx512_on_use(void);

static void tp_mutex_init(tp_mutex *mutex);
static void tp_mutex_destroy(tp_mutex *mutex);
static void tp_lock(tp_mutex *mutex);
static void tp_unlock(tp_mutex *mutex);
TP_OPTIONAL static void tp_condition_init(tp_condition *condition);
TP_OPTIONAL static void tp_condition_destroy(tp_condition *condition);
TP_OPTIONAL static void tp_condition_wait(tp_condition *condition, tp_mutex *mutex);
TP_OPTIONAL static void tp_condition_wake_all(tp_condition *condition);

/* It must stay in place while the thread runs. */
typedef struct {
    void (*main)(void *argument);
    void *argument;
    tp_thread_handle handle;
} tp_thread;
#define TP_LEAST_STACK ((size_t)2 << 20)
TP_OPTIONAL static int tp_thread_start(tp_thread *thread);
TP_OPTIONAL static void tp_thread_join(tp_thread *thread);
TP_OPTIONAL static void tp_yield(void);
/* The handlers must not be called once the library is unloaded. */
static int tp_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

/* A pointer for each thread. If `owns`, it is freed when the thread ends. */
static bool tp_key_make(tp_key *key, bool owns);
static void tp_key_drop(tp_key key);
static void *tp_key_get(tp_key key);
static bool tp_key_set(tp_key key, void *value);

/* Both kinds of memory are NULL when there is none. */
static void *tp_alloc_aligned(size_t alignment, size_t size);
static void tp_free_aligned(void *memory);
TP_OPTIONAL static void *tp_alloc_pages(size_t size);
TP_OPTIONAL static void tp_free_pages(void *pages, size_t size);
TP_OPTIONAL static void tp_prefer_huge_pages(void *pages, size_t size);

typedef struct {
    tp_file_handle handle;
    uint64_t size;        /* 0 for what is not a plain file */
    uint64_t identity[4]; /* its volume, its number there, and the time of its last change */
} tp_file;
static int tp_file_open(const char *path, tp_file *file);
static void tp_file_close(tp_file *file);
/* The whole file, to read. The mapping outlives the file's handle. */
static int tp_file_map(const tp_file *file, bool read_ahead, const void **bytes);
static void tp_file_unmap(const void *bytes, size_t size);
/* Write a file, and the folders above it. Readers see all of it or none; a failure leaves none. */
TP_OPTIONAL static void tp_file_publish(char *path, const void *bytes, size_t size);

/* A variable's value, to be freed. NULL if it is empty, or the process has another's rights. */
TP_OPTIONAL static char *tp_environment(const char *name);

/* The folder of this library, absolute and ending in a separator, to be freed; or NULL. */
TP_OPTIONAL static char *tp_own_folder(void);
/* Where threads cannot be joined while a library unloads: stay loaded for good, and say so. */
TP_OPTIONAL static bool tp_stay_loaded_for_threads(void);

/* Other shared libraries, such as drivers. What is missing is NULL. */
typedef void (*tp_function)(void);
TP_OPTIONAL static void *tp_shared_library_open(const char *name, bool only_if_loaded);
/* Why the latest of this thread's could not be opened. */
TP_OPTIONAL static tp_reason tp_shared_library_failure(void);
TP_OPTIONAL static void tp_shared_library_close(void *library);
/* A NULL library means the symbols that the whole process shares, where there are such. */
TP_OPTIONAL static tp_function tp_shared_library_find(void *library, const char *symbol);
