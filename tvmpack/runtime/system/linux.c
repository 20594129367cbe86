/* system.h on Linux, with glibc, musl or Android's bionic. */
#include <sys/auxv.h>

#define TP_CHANGE_TIME st_ctim
#define TP_READ_AHEAD MAP_POPULATE
#define TP_IS_PRIVILEGED getauxval(AT_SECURE)
#include "posix.c"

#ifdef __GLIBC__
int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void),
                      void *owner);
void __cxa_finalize(void *owner);
static char tp_fork_owner;

/* For an older glibc, pthread_atfork is linked in a version whose handlers outlive the library. */
static int tp_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    return __register_atfork(before, in_parent, in_child, &tp_fork_owner);
}

__attribute__((destructor)) static void tp_forget_forks(void) { __cxa_finalize(&tp_fork_owner); }
#else
/* Bionic drops a library's handlers with it, and musl unloads nothing. */
static int tp_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    return pthread_atfork(before, in_parent, in_child);
}
#endif

static void tp_prefer_huge_pages(void *pages, size_t size) { madvise(pages, size, MADV_HUGEPAGE); }

static void tp_capabilities(uint64_t *words) {
    /* By number, since older headers lack the names. */
    enum { HWCAP2 = 26, RISCV_HWPROBE = 258, RISCV_EXTENSIONS = 4 };
    words[0] = getauxval(AT_HWCAP);
    words[1] = getauxval(HWCAP2);
#ifdef __riscv
    struct {
        int64_t key;
        uint64_t value;
    } probe = {RISCV_EXTENSIONS, 0};
    bool known = syscall(RISCV_HWPROBE, &probe, 1L, 0L, NULL, 0L) == 0 && probe.key >= 0;
    words[2] = known ? probe.value : UINT64_MAX;
#endif
}

static bool tp_enables_avx512_on_use(void) { return false; }

/* Up to two numbers from the start of a small file; those that are not there stay as they were. */
static void tp_read_numbers(const char *path, long long *first, long long *second) {
    char text[64], *end;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    text[length > 0 ? length : 0] = 0;
    *first = strtoll(text, &end, 10);
    if (second)
        *second = strtoll(end, NULL, 10);
}

/* The tightest CPU quota of this process's cgroup and its parents, in cores. */
static int64_t tp_cgroup_cores(void) {
    int64_t cores = TP_MAX_THREADS;
    long long quota = 0, period = 0;
    tp_read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, NULL);
    tp_read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, NULL);
    if (quota > 0 && period > 0)
        cores = (quota + period - 1) / period;

    char line[512], group[512] = "", path[600];
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups))
        if (!strncmp(line, "0::", 3))
            snprintf(group, sizeof group, "%.*s", (int)strcspn(line + 3, "\n"), line + 3);
    if (groups)
        fclose(groups);
    for (char *cut = group + strlen(group); cut; cut = strrchr(group, '/')) {
        *cut = 0;
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/cpu.max", group);
        quota = period = 0;
        tp_read_numbers(path, &quota, &period);
        if (quota > 0 && period > 0)
            cores = tp_min(cores, (quota + period - 1) / period);
    }
    return cores;
}

static int64_t tp_allowed_cores(void) {
    cpu_set_t allowed;
    bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    return tp_min(known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN), tp_cgroup_cores());
}
