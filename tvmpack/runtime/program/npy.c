/* NumPy's .npy files: little-endian, in row-major order. */

#define NPY_MAGIC "\x93NUMPY"
/* NumPy's letter for each of DLPack's type codes. It calls bfloat16 two raw bytes. */
static const char npy_kinds[] = "iuf V b";

/* The text after a key of the header, or "". */
static const char *npy_value(const char *header, const char *key) {
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), ": ") : "";
}

static bool parse_npy_header(const char *header, DLTensor *tensor) {
    char order, kind;
    int size, used = 0;
    if (sscanf(npy_value(header, "'descr'"), "'%c%c%1d'%n", &order, &kind, &size, &used) != 3 ||
        !used || size < 1 || !strchr("<|=", order) || kind == ' ' || !strchr(npy_kinds, kind))
        return false;
    uint8_t code = (uint8_t)(strchr(npy_kinds, kind) - npy_kinds);
    tensor->dtype = (DLDataType){code, (uint8_t)(size * 8), 1};
    const char *at = npy_value(header, "'shape'");
    if (*at++ != '(')
        return false;
    for (char *end; *at != ')'; at = end + strspn(end, ", ")) {
        long long length = strtoll(at, &end, 10);
        if (end == at || length < 0 || tensor->ndim == MAX_AXES)
            return false;
        tensor->shape[tensor->ndim++] = length;
    }
    return !strncmp(npy_value(header, "'fortran_order'"), "False", 5);
}

static void read_npy(const char *path, DLTensor *tensor) {
    FILE *file = open_file(path, false);
    if (!file)
        die(BAD_USAGE, "cannot read %s: %s", path, strerror(errno));
    char start[8], header[4096] = "";
    uint32_t length = 0;
    if (fread(start, 1, 8, file) != 8 || memcmp(start, NPY_MAGIC, 6) ||
        fread(&length, start[6] == 1 ? 2 : 4, 1, file) != 1 || length >= sizeof header ||
        fread(header, 1, length, file) != length)
        die(BAD_USAGE, "%s is not an .npy file; write one with numpy.save", path);
    if (!parse_npy_header(header, tensor))
        die(BAD_USAGE, "%s must hold little-endian numbers in row-major order", path);
    long here = ftell(file);
    uint64_t bytes = bytes_of(tensor);
    /* Asked first, so that a damaged shape is not mistaken for a lack of memory. */
    long end = here >= 0 && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    if (here >= 0)
        fseek(file, here, SEEK_SET);
    if ((end >= 0 && (uint64_t)(end - here) < bytes) ||
        fread(tensor->data = allocate(bytes), 1, (size_t)bytes, file) != bytes)
        die(BAD_USAGE, "%s is cut short; copy it again", path);
    if (fgetc(file) != EOF)
        die(BAD_USAGE, "%s is longer than its shape says; copy it again, and not as text", path);
    fclose(file);
}

static bool put_npy(FILE *file, const DLTensor *tensor) {
    char header[128 + MAX_AXES * 22];
    int length = sprintf(header, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (",
                         npy_kinds[tensor->dtype.code], tensor->dtype.bits / 8);
    for (int32_t axis = 0; axis < tensor->ndim; axis++)
        length += sprintf(header + length, "%" PRId64 ",", tensor->shape[axis]);
    /* The data starts at a multiple of 64 bytes. */
    length += sprintf(header + length, ")}%*s\n", 63 - (10 + length + 2) % 64, "");
    uint16_t stored = (uint16_t)length;
    size_t bytes = (size_t)bytes_of(tensor);
    return fwrite(NPY_MAGIC "\1", 8, 1, file) == 1 && fwrite(&stored, 2, 1, file) == 1 &&
           fwrite(header, stored, 1, file) == 1 && fwrite(tensor->data, 1, bytes, file) == bytes;
}

static void write_npy(const char *path, const DLTensor *tensor) {
    FILE *file = open_file(path, true);
    if (!file || !put_npy(file, tensor) || fclose(file))
        die(BAD_USAGE, "cannot write %s: %s", path, strerror(errno));
}
