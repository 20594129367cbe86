/* A small program that runs a bundle on its own machine: by hand, or for tvmpack's commands.
 * It is one translation unit. The generated bundle.h defines:
 *
 *   BUNDLE_NAME, BUNDLE_LIBRARY, BUNDLE_PARAMS    the library's name and two files' names
 *   BUNDLE_TARGET    the name of its target in the recipe
 *   BUNDLE_LINKED    1 if the library is inside the program, which then has `linked_functions`
 *   BUNDLE_FUNCTIONS how many those are
 *   BUNDLE_TRIALS    defined for the program that measures tuning's candidates
 */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../types.h"
#include "bundle.h"

/* The exit codes of tvmpack itself. */
enum { BAD_USAGE = 2, CANNOT_RUN = 5 };

__attribute__((noreturn)) static void die(int code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, args);
    fputs("\n", stderr);
    va_end(args);
    exit(code);
}

typedef void (*any_function)(void);
typedef struct {
    const char *name, *bytes;
    size_t size;
} sent_file;
static int run_program(int count, char **arguments);

#ifdef _WIN32
#include "windows.c"
#else
#include "posix.c"
#endif

#include "library.c"
#include "npy.c"
#include "recording.c"

#include "by_hand.c"
#include "serve.c"
#ifdef BUNDLE_TRIALS
#include "trials.c"
#endif

static int run_program(int count, char **arguments) {
    if (count == 2 && !strcmp(arguments[1], "serve"))
        return serve(arguments[0]);
#ifdef BUNDLE_TRIALS
    if (count == 1)
        return measure_by_hand(arguments[0]);
#endif
    return run_by_hand(count, arguments);
}
