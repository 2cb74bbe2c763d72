/* A stand-in libnvidia-ml.so.1, with NVML's symbols, structure layouts and error codes. */
#define _GNU_SOURCE
#include "machine.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13, GPU_IS_LOST = 15, VERSION_MISMATCH = 18,
    OPERATING_SYSTEM = 17, ARGUMENT_VERSION_MISMATCH = 25,
};

typedef void *handle; /* The device's position, plus 1. */
struct memory_v1 { unsigned long long total, free, used; };
struct memory_v2 { unsigned version; unsigned long long total, reserved, free, used; };
struct process_info_v1 { unsigned pid; unsigned long long memory; };
struct field_value { unsigned id, scope; long long timestamp, latency; unsigned type, result; unsigned long long value; };
struct fabric_info { unsigned char cluster[16]; unsigned status, clique; unsigned char state; };
struct process_info { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };
struct limits { const char *folder; unsigned long long soft, hard, used; }; /* Only the getter has `used`. */
struct utilization { unsigned gpu, memory; };
struct process_sample { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; };
struct pci_info { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; };

static struct machine machine;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int users;
static FILE *held_open; /* Like the real library's device nodes, it is open from the start until the shutdown. */
static pid_t started_in;

/* One call's private copy of what it needs, so that a call that hangs blocks no other. */
struct view {
    struct device device;
    long long used, old_driver;
    unsigned utilization, count;
    struct process process[MAX_PROCESSES];
};

static int position(handle gpu)
{
    return (int)(intptr_t)gpu - 1;
}

static int failure_of(const struct device *device, const char *call, const char *field)
{
    if (device->lost)
        return GPU_IS_LOST;
    if (field && strstr(device->unsupported, field))
        return NOT_SUPPORTED;
    return listed(device->errors, call + strlen("nvmlDevice"), OK);
}

static int look(handle gpu, const char *call, const char *field, bool with_processes, struct view *view)
{
    int at = position(gpu);
    for (;;) {
        int result = OK;
        pthread_mutex_lock(&mutex);
        if (users == 0 || started_in != getpid())
            result = UNINITIALIZED;
        else if (!machine_refresh(&machine, with_processes))
            result = DRIVER_NOT_LOADED;
        else if (at < 0 || at >= machine.devices)
            result = INVALID_ARGUMENT;
        if (result == OK) {
            view->device = machine.device[at];
            view->device.hang |= machine.hang;
            view->used = machine_used(&machine, at);
            view->old_driver = machine.old_driver;
            view->utilization = (unsigned)view->device.utilization;
            view->count = 0;
            for (int each = 0; with_processes && each < machine.processes; each++)
                if (machine.process[each].device == at) {
                    view->process[view->count++] = machine.process[each];
                    view->utilization = machine.process[each].busy ? 100 : view->utilization;
                }
        }
        pthread_mutex_unlock(&mutex);
        if (result != OK)
            return result;
        if (!view->device.hang)
            return failure_of(&view->device, call, field);
        usleep(50000);
    }
}

#define LOOK(gpu, field, with_processes) LOOK_AS(__func__, gpu, field, with_processes)
#define LOOK_AS(call, gpu, field, with_processes)                                                                      \
    struct view view;                                                                                                  \
    do {                                                                                                               \
        int failure = look(gpu, call, field, with_processes, &view);                                                   \
        if (failure != OK)                                                                                             \
            return failure;                                                                                            \
    } while (0)

/* A call that returns one number. */
#define SCALAR(name, field, with_processes, expression)                                                                \
    EXPORT int nvmlDeviceGet##name(handle gpu, unsigned *value)                                                        \
    {                                                                                                                  \
        LOOK(gpu, field, with_processes);                                                                              \
        *value = (unsigned)(expression);                                                                               \
        return OK;                                                                                                     \
    }

static int copy_text(char *buffer, unsigned size, const char *text)
{
    return (unsigned)snprintf(buffer, size, "%s", text) < size ? OK : INSUFFICIENT_SIZE;
}

static void start_cuda(void)
{
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    int (*init)(unsigned) = cuda ? (int (*)(unsigned))dlsym(cuda, "cuInit") : NULL;
    if (init)
        init(0);
}

EXPORT int nvmlInitWithFlags(unsigned flags)
{
    (void)flags;
    char path[4096];
    FILE *log = sandbox_path(path, sizeof path, "inits") ? fopen(path, "ae") : NULL;
    if (log) { /* One byte for each start, for tests and benchmarks to count. */
        fputc('.', log);
        fclose(log);
    }
    pthread_mutex_lock(&mutex);
    bool loaded;
    while ((loaded = machine_refresh(&machine, false)) && machine.hang)
        usleep(50000);
    if (machine.crash)
        raise(SIGSEGV);
    int result = loaded ? (int)machine.init_error : DRIVER_NOT_LOADED;
    if (result == OK && (started_in != getpid() || !users)) { /* A forked child must start NVML again. */
        for (long long left = machine.init_delay_ms; left > 0; left -= 100)
            usleep((useconds_t)(left < 100 ? left : 100) * 1000);
        started_in = getpid();
        users = 0;
        held_open = sandbox_path(path, sizeof path, "machine") ? fopen(path, "re") : NULL;
    }
    users += result == OK;
    pthread_mutex_unlock(&mutex);
    if (result == OK && machine.nvml_starts_cuda)
        start_cuda();
    return result;
}

EXPORT int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
EXPORT int nvmlInit(void) { return nvmlInitWithFlags(0); }

EXPORT int nvmlShutdown(void)
{
    pthread_mutex_lock(&mutex);
    int result = users > 0 ? OK : UNINITIALIZED;
    users -= users > 0;
    if (!users && held_open && started_in == getpid()) {
        fclose(held_open);
        held_open = NULL;
    }
    pthread_mutex_unlock(&mutex);
    return result;
}

EXPORT const char *nvmlErrorString(int code)
{
    switch (code) {
    case OK: return "Success";
    case NOT_SUPPORTED: return "Not Supported";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case GPU_IS_LOST: return "GPU is lost";
    case VERSION_MISMATCH: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}

EXPORT int nvmlSystemGetDriverVersion(char *text, unsigned size) { return copy_text(text, size, machine.version); }
EXPORT int nvmlSystemGetNVMLVersion(char *text, unsigned size) { return copy_text(text, size, "13.580.00"); }
EXPORT int nvmlSystemGetCudaDriverVersion(int *version) { return *version = (int)machine.cuda_version, OK; }
EXPORT int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = (int)machine.cuda_version, OK; }

/* Find the device with this index and instance, or with this UUID. `count` gets the number of whole GPUs. */
static int find(long long index, long long instance, const char *uuid, handle *found, unsigned *count)
{
    pthread_mutex_lock(&mutex);
    int result = users == 0 || started_in != getpid() ? UNINITIALIZED
                 : machine_refresh(&machine, false)   ? NOT_FOUND
                                                      : DRIVER_NOT_LOADED;
    *count = 0;
    for (int at = 0; (result == NOT_FOUND || result == OK) && at < machine.devices; at++) {
        const struct device *device = &machine.device[at];
        *count += device->instance < 0;
        if (uuid ? strcmp(uuid, device->uuid) == 0 : device->index == index && device->instance == instance) {
            *found = (handle)(intptr_t)(at + 1);
            result = OK;
        }
    }
    pthread_mutex_unlock(&mutex);
    return result;
}

EXPORT int nvmlDeviceGetCount_v2(unsigned *count)
{
    handle none;
    int result = find(-1, -1, NULL, &none, count);
    return result == NOT_FOUND ? (int)machine.count_error : result;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *gpu)
{
    unsigned count;
    int result = find(index, -1, NULL, gpu, &count);
    if (result != OK)
        return result == NOT_FOUND ? INVALID_ARGUMENT : result;
    LOOK(*gpu, NULL, false);
    return OK;
}

EXPORT int nvmlDeviceGetHandleByUUID(const char *uuid, handle *gpu)
{
    unsigned count;
    return find(-1, -1, uuid, gpu, &count);
}

EXPORT int nvmlDeviceGetUUID(handle gpu, char *text, unsigned size)
{
    LOOK(gpu, NULL, false);
    return copy_text(text, size, view.device.uuid);
}

EXPORT int nvmlDeviceGetName(handle gpu, char *text, unsigned size)
{
    LOOK(gpu, "name", false);
    return copy_text(text, size, view.device.name);
}

SCALAR(Index, NULL, false, view.device.index)
SCALAR(MinorNumber, "minor", false, view.device.minor)
SCALAR(ComputeMode, "compute_mode", false, view.device.compute_mode)
SCALAR(PersistenceMode, "persistence", false, view.device.persistence < 0 ? machine.init_delay_ms == 0 : view.device.persistence)
SCALAR(FanSpeed, "fan", true, 30 + view.utilization / 2)
SCALAR(PowerUsage, "power", true, view.device.power < 0 ? 25000 + 2500 * view.utilization : view.device.power)
SCALAR(EnforcedPowerLimit, "power", false, 300000)
SCALAR(PowerManagementLimit, "power", false, 300000)
SCALAR(MaxMigDeviceCount, NULL, false, view.device.mig_slots)
SCALAR(DisplayActive, NULL, false, view.device.display)
SCALAR(RetiredPagesPendingStatus, NULL, false, view.device.retirement_pending)

/* Monitors such as nvitop take a missing symbol for a broken driver, but accept "not supported". */
#define UNSUPPORTED(name) EXPORT int nvmlDeviceGet##name(void) { return NOT_SUPPORTED; }

UNSUPPORTED(ClockInfo)
UNSUPPORTED(ComputeInstanceId)
UNSUPPORTED(CudaComputeCapability)
UNSUPPORTED(DisplayMode)
UNSUPPORTED(DriverModel)
UNSUPPORTED(GpuInstanceId)
UNSUPPORTED(MaxClockInfo)
UNSUPPORTED(PcieThroughput)
UNSUPPORTED(PerformanceState)
UNSUPPORTED(Serial)

EXPORT int nvmlDeviceGetBAR1MemoryInfo(handle gpu, struct memory_v1 *memory)
{
    LOOK(gpu, NULL, false);
    return *memory = (struct memory_v1){256 << 20, 255 << 20, 1 << 20}, OK;
}

EXPORT int nvmlDeviceGetFieldValues(handle gpu, int count, struct field_value *values)
{
    enum { RECOVERY_ACTION = 230, UNSIGNED_INT = 1 };
    LOOK(gpu, NULL, false);
    for (struct field_value *each = values; each < values + count; each++) {
        bool known = each->id == RECOVERY_ACTION && view.device.recovery_action >= 0;
        each->type = UNSIGNED_INT;
        each->result = known ? OK : NOT_SUPPORTED;
        each->value = known ? (unsigned long long)view.device.recovery_action : 1; /* Undefined where there is an error. */
    }
    return OK;
}

EXPORT int nvmlDeviceGetRemappedRows(handle gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                                     unsigned *failed)
{
    LOOK(gpu, NULL, false);
    *corrected = (unsigned)view.device.rows_corrected;
    *uncorrected = (unsigned)view.device.rows_uncorrected;
    *pending = (unsigned)view.device.remap_pending;
    *failed = (unsigned)view.device.remap_failed;
    return view.device.mig ? NOT_SUPPORTED : OK;
}

EXPORT int nvmlDeviceGetTotalEccErrors(handle gpu, int uncorrected, int aggregate, unsigned long long *count)
{
    LOOK(gpu, NULL, false);
    return *count = uncorrected && !aggregate ? (unsigned long long)view.device.ecc_errors : 0, OK;
}

EXPORT int nvmlDeviceGetCurrentClocksEventReasons(handle gpu, unsigned long long *reasons)
{
    LOOK(gpu, NULL, false);
    return *reasons = (unsigned long long)view.device.clock_events, OK;
}

EXPORT int nvmlDeviceGetGpuFabricInfo(handle gpu, struct fabric_info *info)
{
    LOOK(gpu, NULL, false);
    *info = (struct fabric_info){.state = (unsigned char)view.device.fabric_state,
                                 .status = (unsigned)view.device.fabric_status};
    return OK;
}

EXPORT int nvmlDeviceGetTemperature(handle gpu, int sensor, unsigned *value)
{
    LOOK(gpu, "temperature", true);
    *value = view.device.temperature < 0 ? 32 + view.utilization * 2 / 5 : (unsigned)view.device.temperature;
    return sensor == 0 ? OK : INVALID_ARGUMENT;
}

EXPORT int nvmlDeviceGetEncoderUtilization(handle gpu, unsigned *value, unsigned *period)
{
    LOOK(gpu, "utilization", false);
    return *value = 0, *period = 167000, OK;
}

EXPORT int nvmlDeviceGetDecoderUtilization(handle gpu, unsigned *value, unsigned *period)
{
    return nvmlDeviceGetEncoderUtilization(gpu, value, period);
}

EXPORT int nvmlDeviceGetUtilizationRates(handle gpu, struct utilization *rates)
{
    LOOK(gpu, "utilization", true);
    *rates = (struct utilization){view.utilization, view.utilization / 2};
    return view.device.mig || view.device.instance >= 0 ? NOT_SUPPORTED : OK;
}

EXPORT int nvmlDeviceGetNumaNodeId(handle gpu, unsigned *node)
{
    LOOK(gpu, NULL, false);
    *node = (unsigned)view.device.numa_memory;
    return view.device.numa_memory >= 0 ? OK : NOT_SUPPORTED;
}

EXPORT int nvmlDeviceGetCpuAffinity(handle gpu, unsigned words, unsigned long *mask)
{
    LOOK(gpu, "topology", false);
    /* The mask is in hexadecimal, so each word is 16 digits, counted from the end. */
    char *digits = view.device.near_cpus;
    for (unsigned at = 0; at < words; at++) {
        size_t length = strlen(digits);
        char *word = digits + (length > 16 ? length - 16 : 0);
        mask[at] = strtoul(word, NULL, 16);
        *word = '\0';
    }
    return OK;
}

EXPORT int nvmlDeviceGetPciInfo_v3(handle gpu, struct pci_info *info)
{
    LOOK(gpu, NULL, false);
    *info = (struct pci_info){.bus = (0x10u + (unsigned)view.device.index) & 0xff, .id = 0x10de};
    snprintf(info->legacy, sizeof info->legacy, "0000:%02X:00.0", info->bus);
    snprintf(info->bus_id, sizeof info->bus_id, "00000000:%02X:00.0", info->bus);
    return OK;
}

static int read_memory(const char *call, handle gpu, bool new_call, struct memory_v2 *memory)
{
    LOOK_AS(call, gpu, "memory", true);
    if (new_call && view.old_driver)
        return FUNCTION_NOT_FOUND;
    long long left = view.device.memory - view.device.reserved - view.used;
    memory->total = (unsigned long long)view.device.memory;
    memory->reserved = (unsigned long long)view.device.reserved;
    memory->used = (unsigned long long)view.used;
    memory->free = left > 0 ? (unsigned long long)left : 0;
    return view.device.mig ? NO_PERMISSION : OK;
}

EXPORT int nvmlDeviceGetMemoryInfo_v2(handle gpu, struct memory_v2 *memory)
{
    if (memory->version != (2u << 24 | sizeof *memory))
        return ARGUMENT_VERSION_MISMATCH;
    return read_memory(__func__, gpu, true, memory);
}

EXPORT int nvmlDeviceGetMemoryInfo(handle gpu, struct memory_v1 *memory)
{
    struct memory_v2 full = {0};
    int result = read_memory(__func__, gpu, false, &full);
    *memory = (struct memory_v1){full.total, full.free, full.used + full.reserved}; /* The reserve counts as used. */
    return result;
}

static int check_limits(const struct device *device, const struct limits *limits)
{
    if (!device->memory_limits)
        return FUNCTION_NOT_FOUND;
    if (device->mig || device->instance >= 0)
        return NOT_SUPPORTED;
    return access(limits->folder, F_OK) == 0 ? OK : OPERATING_SYSTEM;
}

EXPORT int nvmlDeviceSetMemoryLimits_v1(handle gpu, const struct limits *limits)
{
    LOOK(gpu, NULL, false);
    int result = check_limits(&view.device, limits);
    if (result != OK || geteuid() != 0)
        return result != OK ? result : NO_PERMISSION;
    if (limits->soft > limits->hard || (limits->hard != ~0ULL && limits->hard > (unsigned long long)view.device.memory))
        return INVALID_ARGUMENT;
    return limit_set(&view.device, limits->folder, (long long)limits->hard) ? OK : OPERATING_SYSTEM;
}

EXPORT int nvmlDeviceGetMemoryLimits_v1(handle gpu, struct limits *limits)
{
    LOOK(gpu, NULL, false);
    int result = check_limits(&view.device, limits);
    long long limit = result == OK ? limit_get(&view.device, limits->folder) : -1;
    if (limit < 0)
        return result != OK ? result : NOT_FOUND;
    pthread_mutex_lock(&mutex);
    machine_refresh(&machine, true);
    long long used = limit_used(&machine, position(gpu), limits->folder);
    pthread_mutex_unlock(&mutex);
    *limits = (struct limits){limits->folder, 0, (unsigned long long)limit, (unsigned long long)used};
    return OK;
}

static int list_processes(const char *call, handle gpu, int kind, int version, unsigned *count, void *list)
{
    LOOK_AS(call, gpu, "processes", true);
    if (version == 3 && view.old_driver)
        return FUNCTION_NOT_FOUND;
    if (view.device.mig)
        return NO_PERMISSION;
    unsigned room = *count, instance = (unsigned)view.device.instance;
    *count = 0;
    for (unsigned at = 0; at < view.count; at++) {
        const struct process *process = &view.process[at];
        struct process_info entry = {(unsigned)process->pid, (unsigned long long)process->memory, instance,
                                     view.device.instance < 0 ? instance : 0};
        size_t size = version == 1 ? sizeof(struct process_info_v1) : sizeof entry; /* Later versions add fields. */
        if (process->pid > 0 && process->kinds & kind && (*count)++ < room)
            memcpy((char *)list + (*count - 1) * size, &entry, size);
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

#define PROCESSES(name, kind, version)                                                                                 \
    EXPORT int nvmlDeviceGet##name(handle gpu, unsigned *count, void *list)                                            \
    {                                                                                                                  \
        return list_processes(__func__, gpu, kind, version, count, list);                                              \
    }

PROCESSES(ComputeRunningProcesses_v3, COMPUTE, 3)
PROCESSES(ComputeRunningProcesses_v2, COMPUTE, 2)
PROCESSES(ComputeRunningProcesses, COMPUTE, 1)
PROCESSES(GraphicsRunningProcesses_v3, GRAPHICS, 3)
PROCESSES(GraphicsRunningProcesses_v2, GRAPHICS, 2)
PROCESSES(GraphicsRunningProcesses, GRAPHICS, 1)
PROCESSES(MPSComputeRunningProcesses_v3, MPS, 3)
PROCESSES(MPSComputeRunningProcesses_v2, MPS, 2)
PROCESSES(MPSComputeRunningProcesses, MPS, 1)

/* An idle process has no sample. Busy contexts get equal parts of the GPU. */
EXPORT int nvmlDeviceGetProcessUtilization(handle gpu, struct process_sample *samples, unsigned *count,
                                           unsigned long long since)
{
    LOOK(gpu, "utilization", true);
    if (view.device.mig || view.device.instance >= 0)
        return NOT_SUPPORTED;
    if (!samples || *count < view.count)
        return *count = MAX_PROCESSES, INSUFFICIENT_SIZE;
    unsigned busy = 0;
    for (unsigned at = 0; at < view.count; at++)
        busy += view.process[at].busy;
    *count = 0;
    for (const struct process *each = view.process; each < view.process + view.count; each++) {
        unsigned load = each->busy ? (99 + busy) / busy : (unsigned)each->utilization;
        if (load)
            samples[(*count)++] = (struct process_sample){(unsigned)each->pid, since + 1, load, load / 2, 0, 0};
    }
    return *count ? OK : NOT_FOUND;
}

EXPORT int nvmlDeviceGetMigMode(handle gpu, unsigned *current, unsigned *pending)
{
    LOOK(gpu, NULL, false);
    *current = *pending = (unsigned)view.device.mig;
    return view.device.mig_slots ? OK : NOT_SUPPORTED;
}

EXPORT int nvmlDeviceIsMigDeviceHandle(handle gpu, unsigned *answer)
{
    LOOK(gpu, NULL, false);
    return *answer = view.device.instance >= 0, OK;
}

EXPORT int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle instance, handle *gpu)
{
    unsigned count;
    LOOK(instance, NULL, false);
    return view.device.instance < 0 ? INVALID_ARGUMENT : find(view.device.index, -1, NULL, gpu, &count);
}

EXPORT int nvmlDeviceGetMigDeviceHandleByIndex(handle gpu, unsigned slot, handle *instance)
{
    unsigned count;
    LOOK(gpu, NULL, false);
    return view.device.mig ? find(view.device.index, slot, NULL, instance, &count) : NOT_SUPPORTED;
}

static bool joined(long long one, long long other)
{
    return one > 0 && one == other;
}

/* Answer with what `list` recorded about the GPU with the index `peer`, or else with `modelled`.
 * A negative answer is an error code. */
static int about_peer(const char *list, int peer, int modelled, unsigned *answer)
{
    char key[16];
    snprintf(key, sizeof key, "%d", peer);
    int found = listed(list, key, modelled);
    *answer = (unsigned)found;
    return found < 0 ? -found : OK;
}

EXPORT int nvmlDeviceGetTopologyCommonAncestor(handle gpu, handle peer, unsigned *level)
{
    enum { ONE_SWITCH = 10, NUMA_NODE = 40, SYSTEM = 50 };
    struct view other;
    LOOK(gpu, "topology", false);
    int result = look(peer, __func__, "topology", false, &other);
    if (result != OK)
        return result;
    int modelled = view.device.numa == other.device.numa ? NUMA_NODE : SYSTEM;
    if (joined(view.device.pcie_switch, other.device.pcie_switch))
        modelled = ONE_SWITCH;
    return about_peer(view.device.levels, other.device.index, modelled, level);
}

EXPORT int nvmlDeviceGetP2PStatus(handle gpu, handle peer, int capability, unsigned *status)
{
    enum { NVLINK = 2, STATUS_NOT_SUPPORTED = 5 };
    struct view other;
    LOOK(gpu, "topology", false);
    int result = look(peer, __func__, "topology", false, &other);
    if (result != OK)
        return result;
    int modelled = capability != NVLINK || joined(view.device.nvlink, other.device.nvlink) ? 0 : STATUS_NOT_SUPPORTED;
    return about_peer(view.device.links, other.device.index, modelled, status);
}
