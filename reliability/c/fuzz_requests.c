/* The requests that the runner answers: a code, and then what has passed the message's checksum. */
#include "fuzz_runner.h"

/* A jump through the library would leave its handle locked, so one from a callback ends here. */
static int put_layer_and_return(void *context, const tvmpack_layer *layer) {
    jmp_buf outer;
    memcpy(outer, ended, sizeof outer);
    volatile int is_replaced = 0;
    if (!setjmp(ended))
        is_replaced = put_layer(context, layer);
    memcpy(ended, outer, sizeof outer);
    return is_replaced;
}

static void set_watch(void *handle, tvmpack_watch watch, void *user) {
    first_set_watch(handle, watch ? put_layer_and_return : NULL, user);
}

static void answer_one(content input) {
    api.set_watch = set_watch;
    unsigned code = take_byte(&input);
    /* No request has this code. It stands for a message's frame, which a tuning plan has too. */
    if (code == 0xff) {
        FILE *file = fopen(as_file(input.bytes, input.size), "rb");
        for (message found; receive(file, &code, &found);)
            EXPECT(!memcmp(found.bytes, input.bytes + ftell(file) - found.size, found.size));
        return;
    }
    /* These replace the handle, or last as long as they ask. TIME's tensors are read as RUN's. */
    if (code == PARAMS || code == OPEN || code == TIME)
        return;
    message request = {memcpy(allocate(input.size), input.bytes, input.size), input.size, 0};
    answer(code, &request, &(message){0}, "");
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    int code = run_to_end(answer_one, (content){bytes, size});
    EXPECT(code == 0 || code == CANNOT_RUN);
    return 0;
}
