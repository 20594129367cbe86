/* Each thread's last error. */

#define TP_MESSAGE_SIZE 2048
#define TP_OWN_MESSAGES 16

/* The first threads to fail get these. They are there when memory has run out, and they go with the
 * library, whereas one on the heap is lost if its thread outlives the library. */
static char tp_own_messages[TP_OWN_MESSAGES][TP_MESSAGE_SIZE];
static atomic_uint tp_own_messages_used;
static tp_local tp_own_message, tp_heap_message;
static atomic_int tp_message_was_lost;

static char *tp_find_message(void) {
    char *message = tp_get_local(&tp_own_message);
    return message ? message : tp_get_local(&tp_heap_message);
}

static char *tp_make_message(void) {
    unsigned used = tp_own_messages_used;
    while (used < TP_OWN_MESSAGES &&
           !atomic_compare_exchange_weak(&tp_own_messages_used, &used, used + 1))
        continue;
    char *message = used < TP_OWN_MESSAGES ? tp_own_messages[used] : malloc(TP_MESSAGE_SIZE);
    if (used < TP_OWN_MESSAGES)
        return tp_set_local(&tp_own_message, false, message) ? message : NULL;
    if (message && !tp_set_local(&tp_heap_message, true, message))
        return free(message), NULL;
    return message;
}

__attribute__((destructor)) static void tp_drop_messages(void) {
    tp_drop_local(&tp_own_message, false);
    tp_drop_local(&tp_heap_message, true);
}

static const char *tp_error(void) {
    const char *message = tp_find_message();
    return message ? message : tp_message_was_lost ? "out of memory" : "";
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
    char *kept = tp_find_message();
    if (kept || (kept = tp_make_message()))
        memcpy(kept, message.text, message.length + 1);
    else
        tp_message_was_lost = true;
    return status;
}

static int tp_out_of_memory(void) { return tp_fail(TVMPACK_NO_RESOURCES, "out of memory"); }
