/* What the program needs of Linux, Android and macOS. windows.c has the same functions. */
#include <dlfcn.h>
#include <time.h>
#include <unistd.h>

#define SEPARATORS "/"

int main(int count, char **arguments) { return run_program(count, arguments); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void *alloc_aligned(size_t size) {
    void *memory;
    return posix_memalign(&memory, 64, size) ? NULL : memory;
}
static void free_aligned(void *memory) { free(memory); }

static FILE *open_file(const char *path, bool write) { return fopen(path, write ? "wb" : "rb"); }

/* The standard output, as bytes. Whatever else is printed goes to the standard error from now. */
static FILE *take_output(void) {
    FILE *output = fdopen(dup(1), "wb");
    dup2(2, 1);
    return output;
}

static bool is_on_terminal(void) { return isatty(0) || isatty(1); }

/* The emulator that runs this program, or "". qemu-user disguises /proc/self, but no other name. */
static const char *emulator(void) {
    static char claimed[4096], real[4096];
    bool known = readlink("/proc/self/exe", claimed, sizeof claimed - 1) > 0 &&
                 readlink("/proc/thread-self/exe", real, sizeof real - 1) > 0;
    const char *name = strrchr(real, '/'), *own = strrchr(claimed, '/');
    return known && name && own && strcmp(name, own) ? name + 1 : "";
}

#if !BUNDLE_LINKED
static void *load_library(const char *path) { return dlopen(path, RTLD_NOW); }
static const char *load_error(void) { return dlerror(); }

static any_function find_function(void *library, const char *name) {
    void *found = dlsym(library, name);
    any_function function;
    memcpy(&function, &found, sizeof function);
    return function;
}

/* Through a file that is gone at once; by preference beside the program, where code may run. */
static void *load_library_from_memory(const char *folder, const void *bytes, size_t size) {
    const char *folders[] = {folder, getenv("TMPDIR"), "/tmp"};
    for (int i = 0; i < 3; i++) {
        char path[4096];
        int length = folders[i] ? snprintf(path, sizeof path, "%s/library-XXXXXX", folders[i]) : 0;
        int handle = length > 0 && length < (int)sizeof path ? mkstemp(path) : -1;
        FILE *file = handle < 0 ? NULL : fdopen(handle, "wb");
        if (!file)
            continue;
        bool written = fwrite(bytes, 1, size, file) == size;
        written &= fclose(file) == 0;
        void *library = written ? load_library(path) : NULL;
        unlink(path);
        if (written)
            return library;
    }
    die(CANNOT_RUN, "cannot write the library into %s or /tmp: %s", folder, strerror(errno));
}
#endif
