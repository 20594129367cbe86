/* The program that runs a bundle on a board, changed so that `exit` comes back to the fuzzer. */
#include <setjmp.h>

#include "first.h"
#include "fuzz.h"

static jmp_buf ended;
static FILE *open_stream;
/* What an ending process would have given back. */
static void *blocks[1 << 12];
static size_t block_count;

static void *noted(void *block) {
    if (block)
        blocks[block_count++] = block;
    return block;
}

static void free_noted(void *block) {
    for (size_t i = block_count; i--;)
        if (blocks[i] == block)
            blocks[i] = blocks[--block_count];
    free(block);
}

static int allocate_noted(void **block, size_t alignment, size_t size) {
    if (size > 1 << 20 || block_count + 2 > sizeof blocks / sizeof *blocks)
        return 1;
    return posix_memalign(block, alignment, size) || !noted(*block);
}

static void *reallocate_noted(void *block, size_t size) {
    for (size_t i = 0; i < block_count; i++)
        if (blocks[i] == block)
            return blocks[i] = realloc(block, size);
    return noted(realloc(block, size));
}

static int close_noted(FILE *file) { return open_stream = NULL, fclose(file); }

#define main unused_main
#define exit(code) longjmp(ended, code)
#define posix_memalign allocate_noted
#define realloc reallocate_noted
#define free free_noted
#define fopen(path, mode) (open_stream = fopen(path, mode))
#define fclose close_noted
#include "program/main.c"

const any_function linked_functions[] = {LINKED};

/* Returns the program's exit code. */
static int run_to_end(void (*body)(content), content input) {
    use_linked_library();
    EXPECT(model || !api.open(NULL, &(open_options){sizeof(open_options), .threads = 1}, &model));
    int code = setjmp(ended);
    if (!code)
        body(input);
    if (open_stream)
        fclose(open_stream);
    while (block_count)
        free(blocks[block_count - 1]);
    return code;
}
