/* What the program needs of Windows. posix.c has the same functions. Text is UTF-8. */
#define WIN32_LEAN_AND_MEAN
#include <fcntl.h>
#include <io.h>
#include <malloc.h>
#include <windows.h>

#include <shellapi.h>

#define SEPARATORS "/\\"
#define LONGEST_PATH 32768

/* Valid until the next call. */
static const wchar_t *widened(const char *text) {
    static wchar_t wide[LONGEST_PATH];
    return MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, LONGEST_PATH) ? wide : L"";
}

int main(void) {
    int count = 0;
    wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), &count);
    char **arguments = calloc((size_t)count + 1, sizeof *arguments);
    for (int i = 0; i < count; i++) {
        int size = WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, NULL, 0, NULL, NULL);
        if (!arguments || !(arguments[i] = malloc((size_t)size)))
            die(CANNOT_RUN, "out of memory");
        WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, arguments[i], size, NULL, NULL);
    }
    /* A failure must be a message, not a dialog that nobody sees. */
    SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
    return run_program(count, arguments);
}

static double now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

static void *alloc_aligned(size_t size) { return _aligned_malloc(size, 64); }
static void free_aligned(void *memory) { _aligned_free(memory); }

static FILE *open_file(const char *path, bool write) {
    return _wfopen(widened(path), write ? L"wb" : L"rb");
}

static FILE *take_output(void) {
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
    FILE *output = _fdopen(_dup(1), "wb");
    _dup2(2, 1);
    return output;
}

static bool is_on_terminal(void) {
    DWORD mode;
    return GetConsoleMode(GetStdHandle(STD_INPUT_HANDLE), &mode);
}

static const char *emulator(void) {
    return GetProcAddress(GetModuleHandleW(L"ntdll.dll"), "wine_get_version") ? "wine" : "";
}

#if !BUNDLE_LINKED
static void *load_library(const char *path) {
    static wchar_t full[LONGEST_PATH];
    GetFullPathNameW(widened(path), LONGEST_PATH, full, NULL);
    return LoadLibraryExW(full, NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
}

static const char *load_error(void) {
    static char text[256];
    DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS;
    FormatMessageA(flags | FORMAT_MESSAGE_MAX_WIDTH_MASK, NULL, GetLastError(), 0, text,
                   sizeof text, NULL);
    return text;
}

static any_function find_function(void *library, const char *name) {
    return (any_function)GetProcAddress(library, name);
}

static char temporary_path[4096];
static void *temporary_library;

/* The file of a loaded library cannot be deleted. */
static void delete_temporary_library(void) {
    if (temporary_library)
        FreeLibrary(temporary_library);
    DeleteFileW(widened(temporary_path));
}

static void *load_library_from_memory(const char *folder, const sent_file *files, int count) {
    const char *bytes = files[count - 1].bytes; /* a DLL brings no others */
    size_t size = files[count - 1].size;
    snprintf(temporary_path, sizeof temporary_path, "%s/library-%lu.dll", folder,
             GetCurrentProcessId());
    atexit(delete_temporary_library);
    FILE *file = open_file(temporary_path, true);
    if (!file || fwrite(bytes, 1, size, file) != size || fclose(file))
        die(CANNOT_RUN, "cannot write the library into %s: %s", folder, strerror(errno));
    return temporary_library = load_library(temporary_path);
}
#endif
