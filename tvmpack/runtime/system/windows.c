/* system.h on Windows, with only kernel32 and the C runtime. */
#include <malloc.h>
#include <wchar.h>

/* The longest path that Windows takes, in UTF-16 units. */
#define TP_LONGEST_PATH 32768

/* The two conversions give text to be freed, or NULL with the cause in GetLastError. */
static wchar_t *tp_to_utf16(const char *text) {
    int count = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, NULL, 0);
    wchar_t *wide = count ? malloc((size_t)count * sizeof *wide) : NULL;
    if (wide)
        MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, count);
    return wide;
}

static char *tp_to_utf8(const wchar_t *wide) {
    int count = WideCharToMultiByte(CP_UTF8, 0, wide, -1, NULL, 0, NULL, NULL);
    char *text = count ? malloc((size_t)count) : NULL;
    if (text)
        WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, count, NULL, NULL);
    return text;
}

/* Never 0, since the C runtime's own failures leave no code. */
static int tp_last_error(void) {
    DWORD error = GetLastError();
    return (int)(error ? error : ERROR_NOT_ENOUGH_MEMORY);
}

static tp_reason tp_explain(int error) {
    wchar_t wide[200];
    DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS;
    DWORD length = FormatMessageW(flags, NULL, (DWORD)error, 0, wide, ARRAYSIZE(wide), NULL);
    while (length && wcschr(L". \r\n", wide[length - 1]))
        wide[--length] = 0;
    tp_reason reason;
    if (!length ||
        !WideCharToMultiByte(CP_UTF8, 0, wide, -1, reason.text, sizeof reason.text, NULL, NULL))
        snprintf(reason.text, sizeof reason.text, "Windows error %d", error);
    return reason;
}

static bool tp_is_shortage(int error) {
    return error == ERROR_NOT_ENOUGH_MEMORY || error == ERROR_OUTOFMEMORY ||
           error == ERROR_TOO_MANY_OPEN_FILES;
}

static double tp_now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

static int64_t tp_allowed_cores(void) {
    /* The mask is empty if the process spans several groups of processors. */
    DWORD_PTR allowed, all;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed)
        return __builtin_popcountll(allowed);
    return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

/* Only x86-64 is built for, which asks the CPU itself. */
static void tp_capabilities(TP_OPTIONAL uint64_t *words) {}
static bool tp_enables_avx512_on_use(void) { return false; }

static void tp_mutex_init(tp_mutex *mutex) { InitializeSRWLock(mutex); }
static void tp_mutex_destroy(TP_OPTIONAL tp_mutex *mutex) {}
static void tp_lock(tp_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static void tp_unlock(tp_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static void tp_condition_init(tp_condition *condition) { InitializeConditionVariable(condition); }
static void tp_condition_destroy(TP_OPTIONAL tp_condition *condition) {}
static void tp_condition_wait(tp_condition *condition, tp_mutex *mutex) {
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
}
static void tp_condition_wake_all(tp_condition *condition) { WakeAllConditionVariable(condition); }

static DWORD WINAPI tp_thread_main(void *self) {
    tp_thread *thread = self;
    thread->main(thread->argument);
    return 0;
}

static int tp_thread_start(tp_thread *thread) {
    thread->handle = CreateThread(NULL, TP_LEAST_STACK, tp_thread_main, thread,
                                  STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread->handle ? 0 : tp_last_error();
}

static void tp_thread_join(tp_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
}

static void tp_yield(void) { SwitchToThread(); }
static int tp_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    (void)before, (void)in_parent, (void)in_child;
    return 0;
}

static bool tp_key_make(tp_key *key, bool owns) {
    return (*key = FlsAlloc(owns ? free : NULL)) != FLS_OUT_OF_INDEXES;
}
static void tp_key_drop(tp_key key) { FlsFree(key); }
static void *tp_key_get(tp_key key) { return FlsGetValue(key); }
static bool tp_key_set(tp_key key, void *value) { return FlsSetValue(key, value); }

static void *tp_alloc_aligned(size_t alignment, size_t size) {
    return _aligned_malloc(size ? size : 1, alignment);
}
static void tp_free_aligned(void *memory) { _aligned_free(memory); }

static void *tp_alloc_pages(size_t size) {
    return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}
static void tp_free_pages(void *pages, TP_OPTIONAL size_t size) {
    VirtualFree(pages, 0, MEM_RELEASE);
}
/* Large pages need a privilege that programs rarely hold. */
static void tp_prefer_huge_pages(TP_OPTIONAL void *pages, TP_OPTIONAL size_t size) {}

/* The path in the form \\?\C:\... or \\?\UNC\..., which is free of the limit of 260 characters. */
static wchar_t *tp_long_path(const char *path) {
    enum { PREFIX = 8 };
    wchar_t *given = tp_to_utf16(path);
    wchar_t *full = given ? malloc((PREFIX + TP_LONGEST_PATH) * sizeof *full) : NULL;
    DWORD length = full ? GetFullPathNameW(given, TP_LONGEST_PATH, full + PREFIX, NULL) : 0;
    free(given);
    if (length == 0 || length >= TP_LONGEST_PATH) {
        free(full);
        return NULL;
    }
    const wchar_t *rest = full + PREFIX, *prefix = L"\\\\?\\";
    if (rest[0] == L'\\' && (rest[2] == L'?' || rest[2] == L'.'))
        prefix = L"";
    else if (rest[0] == L'\\')
        prefix = L"\\\\?\\UNC\\", rest += 2;
    wmemcpy(full, prefix, wcslen(prefix));
    wmemmove(full + wcslen(prefix), rest, wcslen(rest) + 1);
    return full;
}

static int tp_file_open(const char *path, tp_file *file) {
    wchar_t *wide = tp_long_path(path);
    if (!wide)
        return tp_last_error();
    /* With these flags the file can be renamed meanwhile, and a folder opens as on Linux. */
    HANDLE handle = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                                OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL);
    int error = handle == INVALID_HANDLE_VALUE ? tp_last_error() : 0;
    free(wide);
    *file = (tp_file){.handle = handle};
    BY_HANDLE_FILE_INFORMATION status;
    if (!error && GetFileInformationByHandle(handle, &status) &&
        !(status.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY)) {
        file->size = (uint64_t)status.nFileSizeHigh << 32 | status.nFileSizeLow;
        file->identity[0] = status.dwVolumeSerialNumber;
        file->identity[1] = (uint64_t)status.nFileIndexHigh << 32 | status.nFileIndexLow;
        file->identity[2] = status.ftLastWriteTime.dwHighDateTime;
        file->identity[3] = status.ftLastWriteTime.dwLowDateTime;
    }
    return error;
}

static void tp_file_close(tp_file *file) { CloseHandle(file->handle); }

static int tp_file_map(const tp_file *file, TP_OPTIONAL bool read_ahead, const void **bytes) {
    HANDLE mapping = CreateFileMappingW(file->handle, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!mapping)
        return tp_last_error();
    *bytes = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
    int error = *bytes ? 0 : tp_last_error();
    CloseHandle(mapping);
    return error;
}

static void tp_file_unmap(const void *bytes, TP_OPTIONAL size_t size) { UnmapViewOfFile(bytes); }

static void tp_make_folders_above(wchar_t *path) {
    for (wchar_t *slash = path; (slash = wcschr(slash + 1, L'\\')); *slash = L'\\')
        *slash = 0, CreateDirectoryW(path, NULL);
}

static void tp_file_publish(char *path, const void *bytes, size_t size) {
    char name[4096];
    int length = snprintf(name, sizeof name, "%s.%lu", path, (unsigned long)GetCurrentThreadId());
    wchar_t *whole = tp_long_path(path), *partial = tp_long_path(name);
    HANDLE handle = INVALID_HANDLE_VALUE;
    if (whole && partial && length < (int)sizeof name) {
        tp_make_folders_above(partial);
        handle = CreateFileW(partial, GENERIC_WRITE, 0, NULL, CREATE_NEW, 0, NULL);
    }
    if (handle != INVALID_HANDLE_VALUE) {
        DWORD done = 0;
        bool written = WriteFile(handle, bytes, (DWORD)size, &done, NULL) && done == size;
        if (!CloseHandle(handle) || !written ||
            !MoveFileExW(partial, whole, MOVEFILE_REPLACE_EXISTING))
            DeleteFileW(partial);
    }
    free(whole), free(partial);
}

static char *tp_environment(const char *name) {
    wchar_t *wide = tp_to_utf16(name), *value = malloc(TP_LONGEST_PATH * sizeof *value);
    DWORD length = wide && value ? GetEnvironmentVariableW(wide, value, TP_LONGEST_PATH) : 0;
    char *text = length && length < TP_LONGEST_PATH ? tp_to_utf8(value) : NULL;
    free(wide), free(value);
    return text;
}

static HMODULE tp_own_module(DWORD flags) {
    HMODULE module = NULL;
    flags |= GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS;
    GetModuleHandleExW(flags, (const wchar_t *)(const void *)&tp_library, &module);
    return module;
}

static char *tp_own_folder(void) {
    HMODULE module = tp_own_module(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT);
    wchar_t *wide = module ? malloc(TP_LONGEST_PATH * sizeof *wide) : NULL;
    bool known = wide && GetModuleFileNameW(module, wide, TP_LONGEST_PATH);
    wchar_t *separator = known ? wcsrchr(wide, L'\\') : NULL;
    if (separator)
        separator[1] = 0;
    char *folder = separator ? tp_to_utf8(wide) : NULL;
    free(wide);
    return folder;
}

/* An ending thread needs the loader's lock, which is held while a library unloads. */
static bool tp_stay_loaded_for_threads(void) {
    return tp_own_module(GET_MODULE_HANDLE_EX_FLAG_PIN) != NULL;
}

static void *tp_shared_library_open(const char *name, bool only_if_loaded) {
    wchar_t *wide = tp_to_utf16(name);
    HMODULE module = NULL;
    if (wide && only_if_loaded)
        GetModuleHandleExW(0, wide, &module);
    else if (wide) /* never from the current folder */
        module = LoadLibraryExW(wide, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    free(wide);
    return module;
}

static tp_reason tp_shared_library_failure(void) { return tp_explain(tp_last_error()); }

static void tp_shared_library_close(void *library) {
    if (library)
        FreeLibrary(library);
}

static tp_function tp_shared_library_find(void *library, const char *symbol) {
    return library ? (tp_function)GetProcAddress(library, symbol) : NULL;
}
