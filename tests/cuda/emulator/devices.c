/* The driver's entry, its failures, and its devices and contexts. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "mock.h"

mock_state mock = {
    .version = 13000, .devices = MOCK_DEVICES, .architectures = {80, 80},
    .memory_limit = 1 << 30, .failure = 999,
};
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pid_t started_in;
/* A context is the address of its count of users. */
static int users[MOCK_DEVICES];
static _Thread_local int *current[16], depth;

int mock_refuse(int error, const char *function, const char *condition) {
    fprintf(stderr, "mock driver: %s needs %s\n", function, condition);
    mock.refusals++;
    return error;
}

int mock_enter(const char *function, bool needs_context) {
    pthread_mutex_lock(&lock);
    mock.calls++;
    /* A failure to give something back would be a leak that no caller can prevent. */
    bool gives_back = strstr(function, "Destroy") || strstr(function, "Free") ||
                      strstr(function, "Release") || strstr(function, "Unload") ||
                      strstr(function, "Pop") || strstr(function, "EndCapture");
    if (!strcmp(function, mock.failing) || (!gives_back && mock.fail_after && !--mock.fail_after))
        return (int)mock.failure;
    if (needs_context && !(depth && *current[depth - 1]))
        return mock_refuse(INVALID_CONTEXT, function, "a current context");
    return 0;
}

void mock_leave(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

int mock_device(void) { return (int)(current[depth - 1] - users); }

int cuDriverGetVersion(int *version) {
    ENTER_WITH(false);
    *version = (int)mock.version;
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == 999 ? "a failure on request" : "refused by the mock";
    return 0;
}

int cuInit(unsigned flags) {
    ENTER_WITH(false);
    REQUIRE(!flags, INVALID_VALUE);
    if (!mock.devices)
        return NO_DEVICE;
    started_in = started_in ? started_in : getpid();
    return started_in == getpid() ? 0 : NOT_INITIALIZED;
}

int cuDeviceGetCount(int *count) {
    ENTER_WITH(false);
    /* As with the real one, a child of a process that has started it cannot use it. */
    if (started_in != getpid())
        return NOT_INITIALIZED;
    *count = (int)mock.devices;
    return 0;
}

int cuDeviceGet(int *device, int index) {
    ENTER_WITH(false);
    REQUIRE(index >= 0 && index < mock.devices, INVALID_DEVICE);
    *device = index;
    return 0;
}

int cuDeviceGetName(char *name, int room, int device) {
    ENTER_WITH(false);
    snprintf(name, (size_t)room, "Mock GPU %c", 'A' + device);
    return 0;
}

int mock_most_shared(int device) {
    int64_t own = mock.architectures[device];
    return (own == 75 ? 64 : own == 80 || own == 87 ? 163 : own == 90 ? 227 : 99) << 10;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { PROCESSORS = 16, MAJOR = 75, MINOR = 76, MOST_SHARED = 97 };
    ENTER_WITH(false);
    if (attribute == MOST_SHARED)
        return *value = mock_most_shared(device), 0;
    REQUIRE(attribute == PROCESSORS || attribute == MAJOR || attribute == MINOR, INVALID_VALUE);
    int architecture = (int)mock.architectures[device];
    *value = attribute == MAJOR ? architecture / 10 : attribute == MINOR ? architecture % 10 : 4;
    return 0;
}

int cuDevicePrimaryCtxRetain(int **context, int device) {
    ENTER_WITH(false);
    users[device]++, mock.contexts++;
    *context = &users[device];
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER_WITH(false);
    REQUIRE(users[device], INVALID_CONTEXT);
    users[device]--, mock.contexts--;
    return 0;
}

int cuCtxGetCurrent(int **context) {
    ENTER_WITH(false);
    *context = depth ? current[depth - 1] : NULL;
    return 0;
}

int cuCtxPushCurrent_v2(int *context) {
    ENTER_WITH(false);
    REQUIRE(context && *context && depth < 16, INVALID_CONTEXT);
    current[depth++] = context;
    return 0;
}

int cuCtxPopCurrent_v2(int **context) {
    ENTER_WITH(false);
    REQUIRE(depth, INVALID_CONTEXT);
    *context = current[--depth];
    return 0;
}
