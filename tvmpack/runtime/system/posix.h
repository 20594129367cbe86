/* The types and macros of system.h on Linux, Android and macOS. */
#include <pthread.h>

#define TP_EXPORT __attribute__((visibility("default")))
#define TP_MERGED __attribute__((weak))
#define TP_PRINTF printf
#define TP_MUTEX_INIT PTHREAD_MUTEX_INITIALIZER

typedef pthread_mutex_t tp_mutex;
typedef pthread_cond_t tp_condition;
typedef pthread_key_t tp_key;
typedef pthread_t tp_thread_handle;
typedef int tp_file_handle;
