/* Calls with any types, shapes, strides and values. Each tensor has a heap block of just its size. */
#include "first.h"
#include "fuzz.h"

enum { MOST_TENSORS = 4, MOST_AXES = 3, MOST_BYTES = 1 << 14 };

typedef struct {
    DLTensor tensor;
    int64_t shape[MOST_AXES], strides[MOST_AXES];
    char *block;
} argument;

/* Mostly small, and sometimes next to a power of two. */
static int64_t take_size(content *from) {
    uint8_t byte = take_byte(from);
    if (byte < 240)
        return byte % 16 - 3 * (byte >= 224);
    uint64_t size = ((uint64_t)1 << take_byte(from) % 64) + byte % 3 - 1;
    return (int64_t)(byte & 8 ? -size : size);
}

/* Zeros give a tensor that suits `info`. Returns whether its memory could be had. */
static int take_argument(content *from, const tvmpack_tensor_info *info, const int64_t *shape,
                         argument *made) {
    uint8_t changes = take_byte(from);
    DLTensor *tensor = &made->tensor;
    *tensor = (DLTensor){NULL, {kDLCPU, 0}, info->ndim, info->dtype, made->shape, NULL, 0};
    if (changes & 1)
        tensor->dtype = (DLDataType){take_byte(from) % 8, take_byte(from), take_byte(from) % 3};
    if (changes & 2)
        tensor->ndim = take_byte(from) % (MOST_AXES + 1);
    if (changes & 4)
        tensor->strides = made->strides;
    __int128 item = (tensor->dtype.bits + 7) / 8, count = 1, low = 0, high = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        int is_known = axis < info->ndim && shape[axis] >= 0 && !(changes & 8);
        int64_t size = made->shape[axis] = is_known ? shape[axis] : take_size(from);
        made->strides[axis] = tensor->strides ? take_size(from) : (int64_t)count;
        if (size < 0 || size > MOST_BYTES || count > MOST_BYTES)
            size = MOST_BYTES + 1;
        *(made->strides[axis] < 0 ? &low : &high) += (__int128)(size - 1) * made->strides[axis];
        count *= size;
    }
    if (!count)
        return 1;
    if (count > MOST_BYTES || (high - low) * item > MOST_BYTES)
        return 0;
    size_t skew = changes >> 4 & 3, bytes = skew + (size_t)((high - low) * item);
    tensor->data = made->block = malloc(bytes);
    tensor->byte_offset = skew + (uint64_t)(-low * item);
    for (size_t at = 0; at < bytes; at++)
        made->block[at] = (char)take_byte(from);
    return 1;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static first_model *model;
    EXPECT(model || !first_open(NULL, &(first_options){sizeof(first_options), .threads = 1}, &model));
    content from = {bytes, size};
    uint8_t choice = take_byte(&from);
    const tvmpack_signature *entry = first_signature(choice % 32);
    if (!entry)
        return 0;
    const char *name = choice & 32 ? entry->function : entry->name;
    int32_t inputs = entry->input_count, count = inputs + entry->output_count;
    argument arguments[MOST_TENSORS] = {0};
    DLTensor *tensors[MOST_TENSORS];
    int has_memory = 1;
    for (int32_t i = 0; i < count; i++) {
        int64_t bound[MOST_AXES];
        int is_bound = i >= inputs && !first_output_shape(name, tensors, inputs, i - inputs, bound);
        const tvmpack_tensor_info *info = &entry->tensors[i];
        has_memory &= take_argument(&from, info, is_bound ? bound : info->shape, &arguments[i]);
        tensors[i] = &arguments[i].tensor;
    }
    int status = has_memory ? first_run(model, name, tensors, count) : 0;
    EXPECT(!status || (status == TVMPACK_BAD_ARGUMENT && *first_error()));
    for (int32_t i = 0; i < count; i++)
        free(arguments[i].block);
    return 0;
}
