#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 120
#ifdef __APPLE__
#define CL_SILENCE_DEPRECATION
#include <OpenCL/cl.h>
#else
#include <CL/cl.h>
#endif
#include <ctype.h>

#include "common.h"

enum { MOST_PLATFORMS = 32, MOST_DEVICES = 64 };
/* Of NVIDIA's extension cl_nv_device_attribute_query. */
enum { NVIDIA_MAJOR = 0x4000, NVIDIA_MINOR = 0x4001 };

typedef struct {
    cl_program program;
    cl_kernel kernel; /* only to ask about */
    size_t most_threads;
} built_function;

/* Setting arguments is slow, so each layer has a kernel of its own, which keeps them. */
typedef struct site {
    struct site *next; /* other sizes may take another function */
    int function, argument_count;
    cl_kernel kernel;
    bool is_set; /* whether the kernel has these values */
    uint64_t values[];
} site;

struct tp_device {
    cl_device_id id;
    cl_context context;
    cl_command_queue queue;
    char name[256], build_options[96];
    int architecture; /* 900 for NVIDIA's 9.0, and 0 for any other device */
    size_t most_threads;
    cl_ulong most_shared, most_bytes;
    built_function *functions;
    tp_memory params, fault;
    tp_memory arena; /* the counters, the scratch memory, and then the slots */
    int64_t arena_bytes;
    bool may_have_fault;
    tp_layers layers;
    site **sites; /* for each layer */
    int site_count;
    tp_offloads *offloads;
};

static int check(cl_int result, const char *doing) {
    return result ? tp_fail(TVMPACK_BAD_DEVICE, "OpenCL failed in %s: error %d", doing, result) : 0;
}
#define CL(name, ...) TP_TRY(check(name(__VA_ARGS__), #name))
#define INTO(variable) sizeof(variable), &(variable), NULL

static void to_lower_case(char *text) {
    for (; *text; text++)
        *text = (char)tolower((unsigned char)*text);
}

/* `which` is PLATFORM:DEVICE by the numbers of `clinfo -l`, or a part of `description`. */
static bool is_wanted(const char *which, const char *numbers, const char *description) {
    char part[256], whole[768];
    if (!which || strspn(which, "0123456789:") == strlen(which))
        return !which || !strcmp(which, numbers);
    snprintf(part, sizeof part, "%s", which);
    snprintf(whole, sizeof whole, "%s%s", description,
             strstr(description, "Portable") ? " pocl" : "");
    to_lower_case(part), to_lower_case(whole);
    return strstr(whole, part);
}

/* Of those that are wanted, a GPU with memory of its own comes first, and a CPU last. */
static int choose_device(const char *which, cl_platform_id *platform, cl_device_id *chosen) {
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint platform_count = 0;
    if (clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count) || !platform_count)
        return tp_fail(TVMPACK_BAD_DEVICE,
                       "there is no OpenCL platform; install the device's OpenCL "
                       "driver, or PoCL to run on the CPU");
    char listing[4096] = "";
    int best = -1;
    for (cl_uint p = 0; p < platform_count && p < MOST_PLATFORMS; p++) {
        cl_device_id ids[MOST_DEVICES];
        cl_uint count = 0;
        if (clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, MOST_DEVICES, ids, &count))
            continue;
        for (cl_uint d = 0; d < count && d < MOST_DEVICES; d++) {
            char name[256] = "", maker[256] = "", numbers[32], description[600];
            cl_device_type type = 0;
            cl_bool is_integrated = CL_FALSE;
            clGetPlatformInfo(platforms[p], CL_PLATFORM_NAME, INTO(maker));
            clGetDeviceInfo(ids[d], CL_DEVICE_NAME, INTO(name));
            clGetDeviceInfo(ids[d], CL_DEVICE_TYPE, INTO(type));
            clGetDeviceInfo(ids[d], CL_DEVICE_HOST_UNIFIED_MEMORY, INTO(is_integrated));
            int merit =
                type & CL_DEVICE_TYPE_GPU ? 3 - !!is_integrated : !(type & CL_DEVICE_TYPE_CPU);
            snprintf(numbers, sizeof numbers, "%u:%u", p, d);
            snprintf(description, sizeof description, "%s (%s, %s)", name,
                     merit > 1 ? "gpu" : merit ? "accelerator" : "cpu", maker);
            size_t used = strlen(listing);
            snprintf(listing + used, sizeof listing - used, "\n  %s  %s", numbers, description);
            if (merit > best && is_wanted(which, numbers, description))
                best = merit, *platform = platforms[p], *chosen = ids[d];
        }
    }
    if (best < 0)
        return tp_fail(TVMPACK_BAD_DEVICE, "there is no OpenCL device%s%s; the devices are:%s",
                       which ? " " : "", which ? which : "", *listing ? listing : " none");
    return 0;
}

static int read_limits(tp_device *device) {
    size_t items[16] = {0};
    cl_device_fp_config floats = 0;
    cl_uint major = 0, minor = 0;
    char extensions[16384] = "";
    clGetDeviceInfo(device->id, CL_DEVICE_NAME, INTO(device->name));
    CL(clGetDeviceInfo, device->id, CL_DEVICE_MAX_WORK_GROUP_SIZE, INTO(device->most_threads));
    CL(clGetDeviceInfo, device->id, CL_DEVICE_MAX_WORK_ITEM_SIZES, INTO(items));
    CL(clGetDeviceInfo, device->id, CL_DEVICE_LOCAL_MEM_SIZE, INTO(device->most_shared));
    CL(clGetDeviceInfo, device->id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, INTO(device->most_bytes));
    CL(clGetDeviceInfo, device->id, CL_DEVICE_SINGLE_FP_CONFIG, INTO(floats));
    if (items[0] < device->most_threads)
        device->most_threads = items[0];
    clGetDeviceInfo(device->id, CL_DEVICE_EXTENSIONS, INTO(extensions));
    if (strstr(extensions, "cl_nv_device_attribute_query")) {
        CL(clGetDeviceInfo, device->id, NVIDIA_MAJOR, INTO(major));
        CL(clGetDeviceInfo, device->id, NVIDIA_MINOR, INTO(minor));
    }
    device->architecture = (int)(major * 100 + minor * 10);
    bool divides_exactly = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    snprintf(device->build_options, sizeof device->build_options, "-w -DTP_ARCH=%d%s",
             device->architecture,
             divides_exactly ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
    return 0;
}

static int clear(tp_device *device, tp_memory memory, int64_t bytes) {
    static const char zeros[TP_COUNTER_BYTES];
    return tp_write(device, memory, zeros, bytes);
}

static int finish(tp_device *device) { return check(clFinish(device->queue), "clFinish"); }

#include "gpu_memory.h"

int tp_open(const char *params_path, const tp_options *options, tp_device **out) {
    tp_device *device = *out = calloc(1, sizeof *device);
    if (!device ||
        !(device->functions = calloc((size_t)tp_function_count + 1, sizeof(built_function))))
        return tp_out_of_memory();
    const char *which =
        options && options->device ? options->device : getenv("TVMPACK_OPENCL_DEVICE");
    cl_platform_id platform = NULL;
    TP_TRY(choose_device(which && *which ? which : NULL, &platform, &device->id));
    TP_TRY(read_limits(device));
    cl_int result;
    cl_context_properties properties[] = {CL_CONTEXT_PLATFORM, (cl_context_properties)platform, 0};
    device->context = clCreateContext(properties, 1, &device->id, NULL, NULL, &result);
    TP_TRY(check(result, "clCreateContext"));
    device->queue = clCreateCommandQueue(device->context, device->id, 0, &result);
    TP_TRY(check(result, "clCreateCommandQueue"));
    TP_TRY(tp_allocate(device, sizeof(int32_t), &device->fault));
    TP_TRY(clear(device, device->fault, sizeof(int32_t)));
    TP_TRY(load_params(device, params_path));
    return tp_open_offloads(&device->offloads, device->queue);
}

void tp_close(tp_device *device) {
    if (!device)
        return;
    if (device->queue)
        clFinish(device->queue);
    tp_close_offloads(device->offloads);
    while (device->site_count--)
        for (site *own = device->sites[device->site_count], *next; own; own = next) {
            next = own->next;
            clReleaseKernel(own->kernel);
            free(own);
        }
    free(device->sites);
    for (int i = 0; device->functions && i < tp_function_count; i++) {
        if (device->functions[i].kernel)
            clReleaseKernel(device->functions[i].kernel);
        if (device->functions[i].program)
            clReleaseProgram(device->functions[i].program);
    }
    tp_release(device, device->params);
    tp_release(device, device->fault);
    tp_release(device, device->arena);
    if (device->queue)
        clReleaseCommandQueue(device->queue);
    if (device->context)
        clReleaseContext(device->context);
    free(device->layers.names);
    free(device->functions);
    free(device);
}

int tp_allocate(tp_device *device, int64_t bytes, tp_memory *memory) {
    *memory = (tp_memory){NULL, 0};
    cl_ulong rounded = (cl_ulong)tp_slot_bytes(bytes);
    if (rounded > device->most_bytes || rounded != (size_t)rounded)
        return tp_fail(TVMPACK_NO_RESOURCES, "a buffer of %" PRId64 " bytes is above the limit of "
                       "%s, which is %" PRIu64, bytes, device->name, (uint64_t)device->most_bytes);
    cl_int result;
    memory->buffer =
        clCreateBuffer(device->context, CL_MEM_READ_WRITE, (size_t)rounded, NULL, &result);
    return check(result, "clCreateBuffer");
}

void tp_release(tp_device *device, tp_memory memory) {
    if (!memory.buffer)
        return;
    /* The caller may next free what `tp_write` still reads. */
    clFinish(device->queue);
    clReleaseMemObject(memory.buffer);
    /* A new buffer may get its handle. */
    for (int layer = 0; layer < device->site_count; layer++)
        for (site *own = device->sites[layer]; own; own = own->next)
            own->is_set = false;
}

int tp_write(tp_device *device, tp_memory to, const void *from, int64_t bytes) {
    if (bytes)
        CL(clEnqueueWriteBuffer, device->queue, to.buffer, CL_FALSE, to.offset, (size_t)bytes, from,
           0, NULL, NULL);
    return 0;
}

int tp_read(tp_device *device, void *to, tp_memory from, int64_t bytes) {
    int32_t fault = 0;
    if (bytes)
        CL(clEnqueueReadBuffer, device->queue, from.buffer, !device->may_have_fault, from.offset,
           (size_t)bytes, to, 0, NULL, NULL);
    if (device->may_have_fault)
        CL(clEnqueueReadBuffer, device->queue, device->fault.buffer, CL_TRUE, 0, sizeof fault,
           &fault, 0, NULL, NULL);
    else if (!bytes)
        CL(clFinish, device->queue);
    device->may_have_fault = false;
    if (!fault)
        return 0;
    TP_TRY(clear(device, device->fault, sizeof fault));
    return tp_report_fault(fault % 4, device->layers.names[fault / 4]);
}

int tp_run(tp_device *device, const tp_entry *entry, const tp_memory *tensors, int64_t *sizes) {
    return entry->run(device, tensors, sizes);
}

static int report_refusal(const tp_device *device, cl_program program, const char *name) {
    size_t size = 0;
    clGetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = calloc(1, size + 1);
    if (log)
        clGetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    int status = tp_fail(TVMPACK_BAD_DEVICE, "the OpenCL driver of %s refuses the kernel %s. Its "
                         "log:\n%s", device->name, name, log ? log : "");
    free(log);
    return status;
}

static int build(tp_device *device, int number) {
    built_function *own = &device->functions[number];
    const tp_function *function = &tp_functions[number];
    if (own->kernel)
        return 0;
    cl_int result = 0;
    /* So that the log counts the lines of the function's own file. */
    const char *sources[] = {tp_prelude, "\n#line 1\n", function->source};
    if (!own->program)
        own->program = clCreateProgramWithSource(device->context, 3, sources, NULL, &result);
    TP_TRY(check(result, "clCreateProgramWithSource"));
    if (clBuildProgram(own->program, 1, &device->id, device->build_options, NULL, NULL))
        return report_refusal(device, own->program, function->name);
    own->kernel = clCreateKernel(own->program, function->name, &result);
    TP_TRY(check(result, "clCreateKernel"));
    size_t limit = 0, required[3] = {0};
    CL(clGetKernelWorkGroupInfo, own->kernel, device->id, CL_KERNEL_WORK_GROUP_SIZE, INTO(limit));
    /* NVIDIA's driver says 256 even of a kernel whose registers it has fitted to more. */
    if (device->architecture)
        CL(clGetKernelWorkGroupInfo, own->kernel, device->id, CL_KERNEL_COMPILE_WORK_GROUP_SIZE,
           INTO(required));
    limit = required[0] > limit ? required[0] : limit;
    own->most_threads = limit < device->most_threads ? limit : device->most_threads;
    return 0;
}

/* The local size, or 0 if the function does not fit. What is plainly too large is not compiled. */
static int fit(tp_device *device, int number, tp_grid grid, size_t *group) {
    const tp_function *function = &tp_functions[number];
    size_t threads = (size_t)grid.threads;
    *group = 0;
    if ((function->needs_nvidia && device->architecture < 800) ||
        (cl_ulong)grid.shared_bytes > device->most_shared ||
        (!function->any_group && threads > device->most_threads))
        return 0;
    TP_TRY(build(device, number));
    size_t size = (size_t)tp_min((int64_t)device->functions[number].most_threads, grid.threads);
    while (size && threads % size)
        size--;
    *group = size == threads || function->any_group ? size : 0;
    return 0;
}

/* One that does not compile "can" be launched, which then reports why. */
bool tp_can_launch(tp_device *device, int function, tp_grid grid) {
    size_t group;
    return fit(device, function, grid, &group) || group;
}

static int find_site(tp_device *device, int layer, int function, int argument_count, site **found) {
    if (layer >= device->site_count) {
        site **sites = realloc(device->sites, (size_t)(layer + 1) * sizeof *sites);
        if (!sites)
            return tp_out_of_memory();
        device->sites = sites;
        while (device->site_count <= layer)
            sites[device->site_count++] = NULL;
    }
    for (*found = device->sites[layer]; *found; *found = (*found)->next)
        if ((*found)->function == function && (*found)->argument_count == argument_count)
            return 0;
    site *made = malloc(sizeof *made + (size_t)argument_count * sizeof *made->values);
    if (!made)
        return tp_out_of_memory();
    cl_int result;
    cl_program program = device->functions[function].program;
    *made = (site){.next = device->sites[layer],
                   .function = function,
                   .argument_count = argument_count,
                   .kernel = clCreateKernel(program, tp_functions[function].name, &result)};
    if (result)
        free(made);
    else
        *found = device->sites[layer] = made;
    return check(result, "clCreateKernel");
}

typedef struct {
    site *site;
    bool skips_equal;
    cl_uint position;
} setter;

static int set(setter *next, uint64_t value, const void *bytes, size_t size) {
    cl_uint position = next->position++;
    if (next->skips_equal && next->site->values[position] == value)
        return 0;
    next->site->values[position] = value;
    return check(clSetKernelArg(next->site->kernel, position, size, bytes), "clSetKernelArg");
}

static int set_int(setter *next, cl_int value) {
    return set(next, (cl_uint)value, &value, sizeof value);
}

static int set_buffer(setter *next, void *buffer) {
    return set(next, (uintptr_t)buffer, &buffer, sizeof buffer);
}

static int set_memory(setter *next, tp_memory memory) {
    TP_TRY(set_buffer(next, memory.buffer));
    return set(next, memory.offset, &(cl_ulong){memory.offset}, sizeof(cl_ulong));
}

int tp_launch(tp_device *device, const tp_call *call, int function, tp_grid grid) {
    int64_t items = tp_mul(grid.blocks, grid.threads);
    size_t global[] = {(size_t)items, (size_t)grid.divisions}, local[] = {0, 1};
    if (grid.blocks <= 0)
        return 0;
    if (grid.blocks > INT32_MAX || (int64_t)global[0] != items)
        return tp_fail(TVMPACK_BAD_ARGUMENT, "the sizes are too large for %s", call->layer);
    TP_TRY(fit(device, function, grid, &local[0]));
    if (!local[0])
        return tp_fail(TVMPACK_BAD_DEVICE, "%s does not fit %s: it needs work-groups of %d, and %d "
                       "bytes of local memory", tp_functions[function].name, device->name,
                       grid.threads, grid.shared_bytes);

    int32_t layer = 0;
    site *own = NULL;
    TP_TRY(tp_layer_number(&device->layers, call->layer, &layer));
    TP_TRY(find_site(device, layer, function, 2 * call->tensor_count + call->size_count + 4, &own));
    setter next = {own, own->is_set, 0};
    own->is_set = false;
    for (int i = 0; i < call->tensor_count; i++)
        TP_TRY(set_memory(&next, call->tensors[i]));
    for (int i = 0; i < call->size_count; i++)
        TP_TRY(set_int(&next, (cl_int)call->sizes[i]));
    TP_TRY(set_memory(&next, tp_at(device->arena, TP_COUNTER_BYTES)));
    TP_TRY(set_buffer(&next, device->fault.buffer));
    TP_TRY(set_int(&next, layer));
    own->is_set = true;
    device->may_have_fault = true;
    cl_int result = clEnqueueNDRangeKernel(device->queue, own->kernel, 2, NULL, global, local, 0,
                                           NULL, NULL);
    return check(result, tp_functions[function].name);
}

#ifdef TP_OFFLOADS
tp_offloads *tp_device_offloads(tp_device *device) { return device->offloads; }
#endif
