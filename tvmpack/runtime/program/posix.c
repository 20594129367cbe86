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

static const char *path_in(const char *folder, const char *name) {
    static char path[8192];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

/* The last of the files; the others are vendors' libraries, which it finds beside itself. They go
 * into a folder that is gone at once, by preference beside the program, where code may run. */
static void *load_library_from_memory(const char *folder, const sent_file *files, int count) {
    const char *folders[] = {folder, getenv("TMPDIR"), "/tmp"};
    for (int i = 0; i < 3; i++) {
        char own[4096];
        int length = folders[i] ? snprintf(own, sizeof own, "%s/library-XXXXXX", folders[i]) : 0;
        if (length <= 0 || length >= (int)sizeof own || !mkdtemp(own))
            continue;
        bool written = true;
        for (int k = 0; k < count && written; k++) {
            FILE *file = open_file(path_in(own, files[k].name), true);
            written = file && fwrite(files[k].bytes, 1, files[k].size, file) == files[k].size;
            written &= file && fclose(file) == 0;
        }
        void *library = written ? load_library(path_in(own, files[count - 1].name)) : NULL;
        for (int k = 0; k < count; k++)
            unlink(path_in(own, files[k].name));
        rmdir(own);
        if (written)
            return library;
    }
    die(CANNOT_RUN, "cannot write the library into %s or /tmp: %s", folder, strerror(errno));
}
#endif
