/* Each thread's last error. A pthread key, because `_Thread_local` would make the library
 * depend on the dynamic loader's own file. */

#define TP_MESSAGE_SIZE 2048

static pthread_key_t tp_error_key;
static atomic_bool tp_error_key_made;

__attribute__((constructor)) static void tp_make_error_key(void) {
    tp_error_key_made = pthread_key_create(&tp_error_key, free) == 0;
}

static char *tp_error_buffer(void) {
    if (!tp_error_key_made)
        return NULL;
    char *buffer = pthread_getspecific(tp_error_key);
    if (!buffer && (buffer = calloc(1, TP_MESSAGE_SIZE)) &&
        pthread_setspecific(tp_error_key, buffer)) {
        free(buffer);
        return NULL;
    }
    return buffer;
}

static void tp_drop_error_key(void) {
    if (atomic_exchange(&tp_error_key_made, false)) {
        free(pthread_getspecific(tp_error_key));
        pthread_key_delete(tp_error_key);
    }
}

static const char *tp_error(void) {
    const char *buffer = tp_error_buffer();
    return buffer ? buffer : "out of memory";
}

/* A message being put together. What does not fit is dropped. */
typedef struct {
    char text[TP_MESSAGE_SIZE];
    size_t length;
} tp_text;

static void tp_append_list(tp_text *out, const char *format, va_list args) {
    size_t room = sizeof out->text - out->length;
    int wanted = vsnprintf(out->text + out->length, room, format, args);
    if (wanted > 0)
        out->length += (size_t)wanted < room ? (size_t)wanted : room - 1;
}

__attribute__((format(printf, 2, 3))) static void tp_append(tp_text *out, const char *format, ...) {
    va_list args;
    va_start(args, format);
    tp_append_list(out, format, args);
    va_end(args);
}

__attribute__((format(printf, 2, 3), cold))
static int tp_fail(int status, const char *format, ...) {
    tp_text message = {.length = 0};
    va_list args;
    va_start(args, format);
    tp_append_list(&message, format, args);
    va_end(args);
    char *buffer = tp_error_buffer();
    if (buffer)
        memcpy(buffer, message.text, message.length + 1);
    return status;
}
