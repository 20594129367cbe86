/* Each thread's last error. A key, because `_Thread_local` would make the library
 * depend on the dynamic loader's own file. */

#define TP_MESSAGE_SIZE 2048

static tp_key tp_error_key;
/* No atomic in the runtime is other than a word: some compilers would need libatomic for it. */
static atomic_int tp_error_key_made;

__attribute__((constructor)) static void tp_make_error_key(void) {
    tp_error_key_made = tp_key_make(&tp_error_key, true);
}

static char *tp_error_buffer(void) {
    if (!tp_error_key_made)
        return NULL;
    char *buffer = tp_key_get(tp_error_key);
    if (!buffer && (buffer = calloc(1, TP_MESSAGE_SIZE)) && !tp_key_set(tp_error_key, buffer)) {
        free(buffer);
        return NULL;
    }
    return buffer;
}

TP_OPTIONAL static void tp_drop_error_key(void) {
    if (atomic_exchange(&tp_error_key_made, false)) {
        free(tp_key_get(tp_error_key));
        tp_key_set(tp_error_key, NULL);
        tp_key_drop(tp_error_key);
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

__attribute__((format(TP_PRINTF, 2, 3)))
static void tp_append(tp_text *out, const char *format, ...) {
    va_list args;
    va_start(args, format);
    tp_append_list(out, format, args);
    va_end(args);
}

__attribute__((format(TP_PRINTF, 2, 3), cold))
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
