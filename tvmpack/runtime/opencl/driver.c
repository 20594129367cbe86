/* The little of OpenCL 1.2 that we use, declared here so that a build needs none of its headers.
 * Its objects are `void *`. */

enum {
    TP_CL_ALLOCATION_FAILURE = -4, TP_CL_OUT_OF_RESOURCES = -5, TP_CL_OUT_OF_HOST_MEMORY = -6,

    TP_CL_PLATFORM_NAME = 0x902,
    TP_CL_DEVICE_TYPE = 0x1000, TP_CL_MAX_GROUP = 0x1004, TP_CL_MAX_ITEMS = 0x1005,
    TP_CL_MAX_ALLOCATION = 0x1010, TP_CL_FLOAT_CONFIG = 0x101B, TP_CL_LOCAL_MEMORY = 0x1023,
    TP_CL_DEVICE_NAME = 0x102B, TP_CL_DRIVER_VERSION = 0x102D, TP_CL_DEVICE_VERSION = 0x102F,
    TP_CL_EXTENSIONS = 0x1030, TP_CL_DEVICE_PLATFORM = 0x1031, TP_CL_UNIFIED_MEMORY = 0x1035,
    TP_CL_NVIDIA_MAJOR = 0x4000, TP_CL_NVIDIA_MINOR = 0x4001,
    TP_CL_CPU = 2, TP_CL_GPU = 4, TP_CL_ACCELERATOR = 8,
    TP_CL_EXACT_DIVISION = 1 << 7,

    TP_CL_CONTEXT_PLATFORM = 0x1084,
    TP_CL_QUEUE_CONTEXT = 0x1090, TP_CL_QUEUE_DEVICE = 0x1091, TP_CL_QUEUE_PROPERTIES = 0x1093,
    TP_CL_OUT_OF_ORDER = 1, TP_CL_PROFILING = 2,

    TP_CL_BUFFER_FLAGS = 0x1101, TP_CL_BUFFER_SIZE = 0x1102, TP_CL_BUFFER_HOST = 0x1103,
    TP_CL_BUFFER_CONTEXT = 0x1106, TP_CL_BUFFER_PARENT = 0x1107, TP_CL_BUFFER_START = 0x1108,
    TP_CL_READ_WRITE = 1, TP_CL_WRITE_ONLY = 2, TP_CL_READ_ONLY = 4, TP_CL_USES_HOST = 8,
    TP_CL_COPIES_HOST = 32,

    TP_CL_PROGRAM_DEVICES = 0x1163, TP_CL_BINARY_SIZES = 0x1165, TP_CL_BINARIES = 0x1166,
    TP_CL_BUILD_LOG = 0x1183,
    TP_CL_KERNEL_GROUP = 0x11B0, TP_CL_REQUIRED_GROUP = 0x11B1,
    TP_CL_STARTED = 0x1282, TP_CL_ENDED = 0x1283
};

/* What to ask, the room for the answer, its place, and the place for its size. */
#define TP_CL_QUERY unsigned, size_t, void *, size_t *
/* The events to wait for, and the place for the command's own. */
#define TP_CL_EVENTS unsigned, void *const *, void **
#define TP_CL_FUNCTIONS(X)                                                                         \
    X(int, platforms, clGetPlatformIDs, unsigned, void **, unsigned *)                             \
    X(int, about_platform, clGetPlatformInfo, void *, TP_CL_QUERY)                                 \
    X(int, devices, clGetDeviceIDs, void *, uint64_t, unsigned, void **, unsigned *)               \
    X(int, about_device, clGetDeviceInfo, void *, TP_CL_QUERY)                                     \
    X(void *, make_context, clCreateContext, const intptr_t *, unsigned, void *const *, void *,    \
      void *, int *)                                                                               \
    X(int, hold_context, clRetainContext, void *)                                                  \
    X(int, drop_context, clReleaseContext, void *)                                                 \
    X(void *, make_stream, clCreateCommandQueue, void *, void *, uint64_t, int *)                  \
    X(int, about_stream, clGetCommandQueueInfo, void *, TP_CL_QUERY)                               \
    X(int, hold_stream, clRetainCommandQueue, void *)                                              \
    X(int, drop_stream, clReleaseCommandQueue, void *)                                             \
    X(int, flush, clFlush, void *)                                                                 \
    X(int, finish, clFinish, void *)                                                               \
    X(int, mark, clEnqueueMarkerWithWaitList, void *, TP_CL_EVENTS)                                \
    X(int, follow, clEnqueueBarrierWithWaitList, void *, TP_CL_EVENTS)                             \
    X(int, about_event, clGetEventProfilingInfo, void *, TP_CL_QUERY)                              \
    X(int, drop_event, clReleaseEvent, void *)                                                     \
    X(void *, make_buffer, clCreateBuffer, void *, uint64_t, size_t, void *, int *)                \
    X(int, about_buffer, clGetMemObjectInfo, void *, TP_CL_QUERY)                                  \
    X(int, drop_buffer, clReleaseMemObject, void *)                                                \
    X(int, write, clEnqueueWriteBuffer, void *, void *, unsigned, size_t, size_t, const void *,    \
      TP_CL_EVENTS)                                                                                \
    X(int, read, clEnqueueReadBuffer, void *, void *, unsigned, size_t, size_t, void *,            \
      TP_CL_EVENTS)                                                                                \
    X(void *, from_source, clCreateProgramWithSource, void *, unsigned, const char **,             \
      const size_t *, int *)                                                                       \
    X(void *, from_binary, clCreateProgramWithBinary, void *, unsigned, void *const *,             \
      const size_t *, const unsigned char **, int *, int *)                                        \
    X(int, build, clBuildProgram, void *, unsigned, void *const *, const char *, void *, void *)   \
    X(int, about_program, clGetProgramInfo, void *, TP_CL_QUERY)                                   \
    X(int, about_build, clGetProgramBuildInfo, void *, void *, TP_CL_QUERY)                        \
    X(int, drop_program, clReleaseProgram, void *)                                                 \
    X(void *, make_kernel, clCreateKernel, void *, const char *, int *)                            \
    X(int, about_kernel, clGetKernelWorkGroupInfo, void *, void *, TP_CL_QUERY)                    \
    X(int, set_argument, clSetKernelArg, void *, unsigned, size_t, const void *)                   \
    X(int, launch, clEnqueueNDRangeKernel, void *, void *, unsigned, const size_t *,               \
      const size_t *, const size_t *, TP_CL_EVENTS)                                                \
    X(int, drop_kernel, clReleaseKernel, void *)

static struct {
#define TP_FIELD(result, field, symbol, ...) result (*field)(__VA_ARGS__);
    TP_CL_FUNCTIONS(TP_FIELD)
#undef TP_FIELD
    bool is_open;
} tp_cl;

static const char *tp_cl_error_name(int result) {
    switch (result) {
    case -2: return "CL_DEVICE_NOT_AVAILABLE";
    case -3: return "CL_COMPILER_NOT_AVAILABLE";
    case -5: return "CL_OUT_OF_RESOURCES";
    case -11: return "CL_BUILD_PROGRAM_FAILURE";
    case -14: return "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST";
    case -30: return "CL_INVALID_VALUE";
    case -34: return "CL_INVALID_CONTEXT";
    case -36: return "CL_INVALID_COMMAND_QUEUE";
    case -38: return "CL_INVALID_MEM_OBJECT";
    case -43: return "CL_INVALID_BUILD_OPTIONS";
    case -51: return "CL_INVALID_ARG_SIZE";
    case -52: return "CL_INVALID_KERNEL_ARGS";
    case -54: return "CL_INVALID_WORK_GROUP_SIZE";
    case -55: return "CL_INVALID_WORK_ITEM_SIZE";
    case -61: return "CL_INVALID_BUFFER_SIZE";
    case -63: return "CL_INVALID_GLOBAL_WORK_SIZE";
    default: return "see CL/cl.h";
    }
}

static int tp_cl_check(int result, const char *doing) {
    if (!result)
        return 0;
    if (result == TP_CL_ALLOCATION_FAILURE || result == TP_CL_OUT_OF_HOST_MEMORY)
        return tp_fail(TVMPACK_NO_RESOURCES, "OpenCL has no memory left while %s", doing);
    return tp_fail(result == TP_CL_OUT_OF_RESOURCES ? TVMPACK_NO_RESOURCES : TVMPACK_BAD_DEVICE,
                   "OpenCL failed while %s: error %d (%s)", doing, result, tp_cl_error_name(result));
}
#define TP_CL(call, doing) TP_TRY(tp_cl_check(tp_cl.call, doing))
#define TP_CL_INTO(variable) sizeof(variable), &(variable), NULL

/* A platform's or a device's text of any length, to be freed. */
static int tp_cl_text(int (*about)(void *, TP_CL_QUERY), void *object, unsigned what, char **text) {
    size_t size = 0;
    *text = NULL;
    TP_TRY(tp_cl_check(about(object, what, 0, NULL, &size), "asking about a device"));
    if (!(*text = calloc(1, size + 1)))
        return tp_out_of_memory();
    return tp_cl_check(about(object, what, size, *text, NULL), "asking about a device");
}

static int tp_cl_append(tp_text *out, int (*about)(void *, TP_CL_QUERY), void *object,
                        unsigned what) {
    char *text;
    int status = tp_cl_text(about, object, what, &text);
    if (!status)
        tp_append(out, "%.200s", text);
    free(text);
    return status;
}

static int tp_open_first(const char *const *names, const char *remedy, void **library) {
    tp_reason reason = {""};
    for (const char *const *name = names; *name; name++) {
        if ((*library = tp_shared_library_open(*name, false)))
            return 0;
        if (name == names)
            reason = tp_shared_library_failure();
    }
    return tp_fail(TVMPACK_BAD_DEVICE, "no OpenCL library can be loaded (%s: %s); %s", *names,
                   reason.text, remedy);
}

/* The driver stays loaded, since it has threads and handlers of its own. */
static int tp_open_driver(void) {
    if (tp_cl.is_open)
        return 0;
    void *driver = NULL;
    char *named = tp_environment("TVMPACK_OPENCL_LIBRARY");
    int status = named ? tp_open_first((const char *[]){named, NULL},
                                       "correct or unset TVMPACK_OPENCL_LIBRARY", &driver)
                       : tp_open_first((const char *[]){TP_OPENCL_LIBRARIES, NULL},
                                       "install the device's OpenCL driver, or name its file in "
                                       "TVMPACK_OPENCL_LIBRARY; a program that is linked with "
                                       "-static can load none", &driver);
    free(named);
    TP_TRY(status);
#define TP_FIND(result, field, symbol, ...)                                                     \
    if (!(tp_cl.field = (result(*)(__VA_ARGS__))tp_shared_library_find(driver, #symbol)))       \
        return tp_fail(TVMPACK_BAD_DEVICE, "the OpenCL library has no %s; it must be for "      \
                                           "OpenCL 1.2 or later", #symbol);
    TP_CL_FUNCTIONS(TP_FIND)
#undef TP_FIND
    tp_cl.is_open = true;
    return 0;
}
