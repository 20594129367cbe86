/* The weights. Their offsets are compiled in, so the file is checked but never parsed. */

#define TP_PARAMS_MAGIC 0xF7E58D4F05049CB7u
#define TP_FIRST_NAME 32

typedef struct {
    const char *bytes;
    void *copy; /* to free, if the caller's bytes were not aligned */
    bool mapped;
    tp_file file; /* what was mapped, so that other handles can share it */
    int users;
} tp_params;

static tp_params *tp_shared_params;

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
    if (tp_checksum(bytes, (size_t)size) != *tp_library.checksum)
        return tp_fail(TVMPACK_BAD_PARAMS,
                       "%s fails its checksum: the params are damaged; copy them again", what);
    return 0;
}

static void tp_release_params(tp_params *params) {
    if (!params)
        return;
    tp_lock(&tp_shared_lock);
    bool last = --params->users == 0;
    if (last && tp_shared_params == params)
        tp_shared_params = NULL;
    tp_unlock(&tp_shared_lock);
    if (!last)
        return;
    if (params->mapped)
        tp_file_unmap(params->bytes, (size_t)params->file.size);
    tp_free_aligned(params->copy);
    free(params);
}

static int tp_new_params(tp_params **params) {
    if (!(*params = calloc(1, sizeof **params)))
        return tp_out_of_memory();
    (*params)->users = 1;
    return 0;
}

/* With `or_replaced`, also those of a file that another has replaced since, as a rebuild does. */
static tp_params *tp_share_params(const tp_file *file, bool or_replaced) {
    tp_lock(&tp_shared_lock);
    tp_params *params = tp_shared_params;
    bool same = params && params->file.size == file->size &&
                !memcmp(params->file.identity, file->identity, sizeof file->identity);
    if (params && or_replaced)
        same |= params->file.identity[1] != file->identity[1];
    if (same)
        params->users++;
    tp_unlock(&tp_shared_lock);
    return same ? params : NULL;
}

static int tp_map_params(const tp_file *file, const char *path, bool is_own, tp_params **out) {
    if (file->size == 0)
        return tp_fail(TVMPACK_BAD_PARAMS, "%s is not a params file", path);
    if ((*out = tp_share_params(file, is_own)))
        return 0;
    TP_TRY(tp_new_params(out));
    const void *bytes = NULL;
    int error = tp_file_map(file, file->size == tp_library.params_size, &bytes);
    if (error)
        return tp_fail(TVMPACK_NO_RESOURCES, "cannot map the %" PRIu64 " bytes of %s: %s",
                       file->size, path, tp_explain(error).text);
    (*out)->bytes = bytes, (*out)->mapped = true, (*out)->file = *file;
    TP_TRY(tp_check_params(bytes, file->size, path));
    tp_lock(&tp_shared_lock);
    tp_shared_params = *out;
    tp_unlock(&tp_shared_lock);
    return 0;
}

/* Like the functions below, it may leave `*params` to be released when it fails. */
static int tp_params_from_path(const char *path, bool is_own, tp_params **params) {
    tp_file file = {.size = 0};
    int error = tp_file_open(path, &file);
    if (error)
        return tp_fail(tp_is_shortage(error) ? TVMPACK_NO_RESOURCES : TVMPACK_BAD_PARAMS,
                       "cannot open the params %s: %s", path, tp_explain(error).text);
    int status = tp_map_params(&file, path, is_own, params);
    tp_file_close(&file);
    return status;
}

#ifdef TP_STATIC
static int tp_params_beside_library(TP_OPTIONAL tp_params **params) {
    return tp_fail(TVMPACK_BAD_PARAMS,
                   "a static library has no folder of its own; give the path of %s, or its bytes",
                   tp_library.params_file);
}
#else
/* Found at load, because the library's path may be relative to a folder that is left later. */
static char *tp_library_folder;

__attribute__((constructor)) static void tp_find_library(void) {
    tp_library_folder = tp_own_folder();
}

static int tp_params_beside_library(tp_params **params) {
    if (!tp_library_folder)
        return tp_fail(TVMPACK_BAD_PARAMS, "cannot tell where the library is; give the path of %s",
                       tp_library.params_file);
    char path[4096];
    snprintf(path, sizeof path, "%s%s", tp_library_folder, tp_library.params_file);
    return tp_params_from_path(path, true, params);
}
#endif

static int tp_params_from_file(const char *path, tp_params **params) {
    return path ? tp_params_from_path(path, false, params) : tp_params_beside_library(params);
}

static int tp_params_from_memory(const void *bytes, size_t size, tp_params **params) {
    if (!bytes)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the params are NULL");
    TP_TRY(tp_check_params(bytes, size, "the given memory"));
    TP_TRY(tp_new_params(params));
    if ((uintptr_t)bytes % TP_ALIGNMENT) {
        if (!((*params)->copy = tp_alloc_aligned(TP_ALIGNMENT, size)))
            return tp_fail(TVMPACK_NO_RESOURCES, "out of memory for an aligned copy of the params");
        bytes = memcpy((*params)->copy, bytes, size);
    }
    (*params)->bytes = bytes;
    return 0;
}
