/* The weights. Their offsets are compiled in, so the file is checked but never parsed. */

#define TP_PARAMS_MAGIC 0xF7E58D4F05049CB7u
#define TP_FIRST_NAME 32

typedef struct {
    const char *bytes;
    void *copy;       /* to free, if the caller's bytes were not aligned */
    bool mapped;
    struct stat file; /* what was mapped, so that other handles can share it */
    int users;
} tp_params;

static tp_params *tp_shared_params;

/* Fletcher's two sums over 64-bit words: they see order too, and run at the speed of memory. */
static bool tp_checksum_matches(const char *bytes, size_t size) {
    enum { LANES = 8 };
    uint64_t plain[LANES] = {0}, running[LANES] = {0}, words[LANES], sums[2] = {0, 0};
    for (size_t at = 0; at < size; at += sizeof words) {
        if (size - at >= sizeof words)
            memcpy(words, bytes + at, sizeof words);
        else
            memcpy(memset(words, 0, sizeof words), bytes + at, size - at);
        __builtin_prefetch(bytes + at + 2048);
        for (int i = 0; i < LANES; i++)
            running[i] += plain[i] += words[i];
    }
    for (int i = 0; i < LANES; i++) {
        sums[0] += plain[i];
        sums[1] += running[i] * LANES - plain[i] * (uint64_t)i;
    }
    return sums[0] == tp_library.checksum[0] && sums[1] == tp_library.checksum[1];
}

static int tp_check_params(const char *bytes, uint64_t size, const char *what) {
    uint64_t magic = TP_PARAMS_MAGIC;
    size_t length = strlen(tp_library.fingerprint);
    if (size < sizeof magic || memcmp(bytes, &magic, sizeof magic))
        return tp_fail(TVMPACK_BAD_PARAMS, "%s is not a params file", what);
    if (size >= TP_FIRST_NAME + length &&
        memcmp(bytes + TP_FIRST_NAME, tp_library.fingerprint, length))
        return tp_fail(TVMPACK_BAD_PARAMS,
                       "%s holds the params of another build; use the %s made with this library",
                       what, tp_library.params_file);
    if (size != tp_library.params_size)
        return tp_fail(TVMPACK_BAD_PARAMS,
                       "%s has %" PRIu64 " bytes, not %" PRIu64
                       ": the params were cut short or copied as text; copy them again",
                       what, size, tp_library.params_size);
    if (!tp_checksum_matches(bytes, (size_t)size))
        return tp_fail(TVMPACK_BAD_PARAMS,
                       "%s fails its checksum: the params are damaged; copy them again", what);
    return 0;
}

static void tp_release_params(tp_params *params) {
    if (!params)
        return;
    pthread_mutex_lock(&tp_shared_lock);
    bool last = --params->users == 0;
    if (last && tp_shared_params == params)
        tp_shared_params = NULL;
    pthread_mutex_unlock(&tp_shared_lock);
    if (!last)
        return;
    if (params->mapped)
        munmap((void *)params->bytes, (size_t)params->file.st_size);
    free(params->copy);
    free(params);
}

static int tp_new_params(tp_params **params) {
    if (!(*params = calloc(1, sizeof **params)))
        return tp_fail(TVMPACK_NO_RESOURCES, "out of memory");
    (*params)->users = 1;
    return 0;
}

static tp_params *tp_share_params(const struct stat *file) {
    pthread_mutex_lock(&tp_shared_lock);
    tp_params *params = tp_shared_params;
    bool same = params && params->file.st_dev == file->st_dev &&
                params->file.st_ino == file->st_ino && params->file.st_size == file->st_size &&
                !memcmp(&params->file.st_ctim, &file->st_ctim, sizeof file->st_ctim);
    if (same)
        params->users++;
    pthread_mutex_unlock(&tp_shared_lock);
    return same ? params : NULL;
}

static int tp_map_params(int file, const char *path, tp_params **out) {
    struct stat status;
    if (fstat(file, &status) || !S_ISREG(status.st_mode) || status.st_size == 0)
        return tp_fail(TVMPACK_BAD_PARAMS, "%s is not a params file", path);
    if ((*out = tp_share_params(&status)))
        return 0;
    TP_TRY(tp_new_params(out));
    int populate = (uint64_t)status.st_size == tp_library.params_size ? MAP_POPULATE : 0;
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE | populate, file, 0);
    if (bytes == MAP_FAILED)
        return tp_fail(TVMPACK_NO_RESOURCES, "cannot map %s: %s", path, strerror(errno));
    (*out)->bytes = bytes, (*out)->mapped = true, (*out)->file = status;
    TP_TRY(tp_check_params(bytes, (uint64_t)status.st_size, path));
    pthread_mutex_lock(&tp_shared_lock);
    tp_shared_params = *out;
    pthread_mutex_unlock(&tp_shared_lock);
    return 0;
}

/* Found at load, because the library's path may be relative to a folder that is left later. */
static char *tp_library_path;

__attribute__((constructor)) static void tp_find_library(void) {
    Dl_info library;
    if (dladdr(&tp_library, &library) && library.dli_fname)
        tp_library_path = realpath(library.dli_fname, NULL);
}

/* Like the next function, it may leave `*params` to be released when it fails. */
static int tp_params_from_file(const char *path, tp_params **params) {
    char beside[4096];
    if (!path) {
        if (!tp_library_path)
            return tp_fail(TVMPACK_BAD_PARAMS,
                           "cannot tell where the library is; give the path of %s",
                           tp_library.params_file);
        int folder = (int)(strrchr(tp_library_path, '/') - tp_library_path);
        snprintf(beside, sizeof beside, "%.*s/%s", folder, tp_library_path, tp_library.params_file);
        path = beside;
    }
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return tp_fail(TVMPACK_BAD_PARAMS, "cannot open the params %s: %s", path, strerror(errno));
    int status = tp_map_params(file, path, params);
    close(file);
    return status;
}

static int tp_params_from_memory(const void *bytes, size_t size, tp_params **params) {
    if (!bytes)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the params are NULL");
    TP_TRY(tp_check_params(bytes, size, "the given memory"));
    TP_TRY(tp_new_params(params));
    if ((uintptr_t)bytes % TP_ALIGNMENT) {
        if (posix_memalign(&(*params)->copy, TP_ALIGNMENT, size))
            return tp_fail(TVMPACK_NO_RESOURCES, "out of memory for an aligned copy of the params");
        bytes = memcpy((*params)->copy, bytes, size);
    }
    (*params)->bytes = bytes;
    return 0;
}
