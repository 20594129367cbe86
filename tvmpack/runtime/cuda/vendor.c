/* Open a vendor's library, such as cuBLAS. It stays loaded. */

/* Each takes a list of X(field, symbol, parameters...). */
#define TP_VENDOR_FIELD(field, symbol, ...) int (*field)(__VA_ARGS__);
#define TP_VENDOR_SYMBOL(field, symbol, ...) #symbol,

typedef struct {
    const char *title, *option;
    const char *const *symbols; /* ending in NULL */
    void *functions;            /* a struct that has a field for each */
    bool is_open;
} tp_vendor;

/* `files` end in NULL. One that the process has already comes before any other. */
static bool tp_load_vendor(const tp_vendor *vendor, const char *const *files) {
    void *library = NULL;
    for (int only_if_loaded = 1; only_if_loaded >= 0; only_if_loaded--)
        for (const char *const *file = files; *file && !library; file++)
            library = tp_shared_library_open(*file, only_if_loaded);
    for (size_t i = 0; library && vendor->symbols[i]; i++) {
        void (*found)(void) = tp_shared_library_find(library, vendor->symbols[i]);
        if (!found)
            return false;
        memcpy((char *)vendor->functions + i * sizeof found, &found, sizeof found);
    }
    return library != NULL;
}

static int tp_open_vendor(tp_vendor *vendor, const char *const *files) {
    tp_lock(&tp_devices_lock);
    bool is_open = vendor->is_open = vendor->is_open || tp_load_vendor(vendor, files);
    tp_unlock(&tp_devices_lock);
    if (is_open)
        return 0;
    return tp_fail(TVMPACK_BAD_DEVICE, "%s is not found (%s); add its folder to LD_LIBRARY_PATH, "
                   "or build without -libs=%s", vendor->title, files[0], vendor->option);
}
