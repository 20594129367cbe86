/* An exported program finds shapes from the lengths of raw files. They must have those lengths. */
#include "fuzz.h"
#include "support/shapes.h"

static int64_t take_number(content *from, int bytes) {
    int64_t number = 0;
    for (int i = 0; i < bytes; i++)
        number |= (int64_t)take_byte(from) << 8 * i;
    return number;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    content from = {bytes, size};
    uint8_t choice = take_byte(&from);
    const tp_entry *entry = &tp_entries[choice % 32 % tp_entry_count];
    char *paths[TP_MAX_TENSORS];
    int64_t lengths[TP_MAX_TENSORS];
    tp_request request = {choice & 32 ? entry->function : entry->name,
                          take_byte(&from) % (TP_MAX_TENSORS + 1), paths, lengths, 0, NULL};
    for (int i = 0; i < request.file_count; i++)
        paths[i] = "file", lengths[i] = take_number(&from, 3);
    tp_given_size given[] = {{"n", take_number(&from, 4) & INT32_MAX}, {"m", take_byte(&from)}};
    request.given = given, request.given_count = choice >> 6 & 3 ? 1 + (choice >> 7) : 0;
    int inputs = 0;
    tp_binding binding;
    int status = tp_count_inputs(&request, &inputs);
    status = status ? status : tp_bind(&request, &binding);
    EXPECT(!status || (status == TVMPACK_BAD_ARGUMENT && *tp_error()));
    for (int i = 0; !status && i < inputs; i++)
        EXPECT(tp_bytes(&binding, i) == lengths[i]);
    return 0;
}
