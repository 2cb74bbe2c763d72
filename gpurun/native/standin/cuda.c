/* A stand-in libcuda.so.1: enough of the driver API to pick a device, hold a context, allocate, and look busy.
 * It computes nothing, and is not thread-safe. */
#define _GNU_SOURCE
#include "machine.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
};

#define CONTEXT_SIZE (64LL << 20)
#define BUSY_MS 1000

struct context {
    int device, fd, users;
    struct context_record record;
};

static struct machine machine;
static struct context contexts[MAX_DEVICES], *current;
static int visible, init_result = NOT_INITIALIZED;
static pid_t started_in;

static int in_order(int step)
{
    return machine.cuda_reversed ? machine.devices - 1 - step : step;
}

/* The device that one entry of the mask names, or -1. */
static int named(const char *entry, bool by_uuid)
{
    char *end;
    unsigned long number = strtoul(entry, &end, 10);
    int found = -1, rank = 0;
    if (by_uuid ? strncmp(entry, "GPU-", 4) != 0 && strncmp(entry, "MIG-", 4) != 0 : end == entry)
        return -1;
    for (int step = 0; step < machine.devices; step++) {
        int at = in_order(step);
        const struct device *device = &machine.device[at];
        if (device->lost) /* NVML keeps a lost GPU's slot, but CUDA does not. */
            continue;
        bool counted = device->instance < 0;
        if (by_uuid ? strncmp(entry, device->uuid, strlen(entry)) == 0 : counted && (unsigned long)rank == number) {
            if (found >= 0)
                return -1;
            found = at;
        }
        rank += counted;
    }
    return found;
}

static void apply_mask(void)
{
    const char *given = getenv("CUDA_VISIBLE_DEVICES");
    char mask[8192], *rest = mask;
    if (!given) {
        for (int step = 0; step < machine.devices; step++)
            if (!machine.device[in_order(step)].lost && !machine.device[in_order(step)].mig)
                contexts[visible++].device = in_order(step);
        return;
    }
    snprintf(mask, sizeof mask, "%s", given);
    bool by_uuid = strncmp(mask, "GPU-", 4) == 0 || strncmp(mask, "MIG-", 4) == 0;
    for (char *entry; (entry = strsep(&rest, ","));) {
        int device = named(entry, by_uuid);
        if (device < 0) /* A bad entry ends the list, and a repeat empties it. */
            return;
        for (int at = 0; at < visible; at++)
            if (contexts[at].device == device) {
                visible = 0;
                return;
            }
        contexts[visible++].device = device;
    }
}

/* As in NVIDIA's libcuda, a hook that returns 0 is unloaded, and is called again by the next cuInit. */
static void inject(void)
{
    static bool injected;
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path && !injected ? dlopen(path, RTLD_NOW) : NULL;
    int (*hook)(void) = library ? (int (*)(void))dlsym(library, "InitializeInjection") : NULL;
    if (hook)
        injected = hook() != 0;
    if (library && !injected)
        dlclose(library);
}

EXPORT int cuInit(unsigned flags)
{
    if (flags != 0)
        return INVALID_VALUE;
    inject();
    if (started_in == 0) { /* The mask is read once. */
        started_in = getpid();
        if (machine_refresh(&machine, false))
            apply_mask();
        init_result = visible ? OK : NO_DEVICE;
    }
    return started_in == getpid() ? init_result : NOT_INITIALIZED;
}

#define READY(ordinal)                                                                                                 \
    do {                                                                                                               \
        if (init_result != OK || started_in != getpid())                                                               \
            return NOT_INITIALIZED;                                                                                    \
        if ((ordinal) < 0 || (ordinal) >= visible)                                                                     \
            return INVALID_DEVICE;                                                                                     \
    } while (0)

EXPORT int cuDriverGetVersion(int *version) { return *version = 13000, OK; }

EXPORT int cuDeviceGetCount(int *count)
{
    READY(0);
    return *count = visible, OK;
}

EXPORT int cuDeviceGet(int *device, int ordinal)
{
    READY(ordinal);
    return *device = ordinal, OK;
}

EXPORT int cuDeviceGetName(char *name, int size, int ordinal)
{
    READY(ordinal);
    snprintf(name, (size_t)size, "%s", machine.device[contexts[ordinal].device].name);
    return OK;
}

EXPORT int cuDeviceGetUuid_v2(unsigned char *uuid, int ordinal)
{
    READY(ordinal);
    const char *text = machine.device[contexts[ordinal].device].uuid + strlen("GPU-");
    for (int at = 0; at < 16; at++, text += 2) {
        text += *text == '-';
        if (sscanf(text, "%2hhx", &uuid[at]) != 1)
            return INVALID_DEVICE;
    }
    return OK;
}

EXPORT int cuDeviceGetUuid(unsigned char *uuid, int ordinal) { return cuDeviceGetUuid_v2(uuid, ordinal); }

EXPORT int cuDeviceTotalMem_v2(size_t *bytes, int ordinal)
{
    READY(ordinal);
    return *bytes = (size_t)machine.device[contexts[ordinal].device].memory, OK;
}

static int save(const struct context *context)
{
    size_t size = offsetof(struct context_record, checkpoint);
    return pwrite(context->fd, &context->record, size, 0) == (ssize_t)size ? OK : OUT_OF_MEMORY;
}

/* Every call blocks while another process has locked or checkpointed this one. */
static void wait_until_running(const struct context *context)
{
    struct context_record record;
    while (pread(context->fd, &record, sizeof record, 0) == sizeof record && state_of(&record) != RUNNING)
        usleep(10000);
}

static bool admits_context(int at)
{
    enum { PROHIBITED = 2, ONE_AT_A_TIME = 3 };
    const struct device *device = &machine.device[at];
    for (int each = 0; device->compute_mode == ONE_AT_A_TIME && each < machine.processes; each++)
        if (machine.process[each].device == at && machine.process[each].kinds & COMPUTE)
            return false;
    return device->compute_mode != PROHIBITED && !device->lost && !device->mig;
}

/* The context's file gets its final name only once it is locked, or a reader would delete it as stale. */
static int open_context(struct context *context)
{
    char draft[PATH_MAX], path[PATH_MAX];
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    if (!machine_refresh(&machine, true) || !admits_context(context->device) ||
        !sandbox_path(draft, sizeof draft, "contexts/.XXXXXXXXXXXX") || (context->fd = mkostemp(draft, O_CLOEXEC)) < 0)
        return DEVICE_UNAVAILABLE;
    context->record = (struct context_record){.memory = CONTEXT_SIZE};
    memcpy(context->record.uuid, machine.device[context->device].uuid, sizeof context->record.uuid);
    strcpy(path, draft);
    strrchr(path, '/')[1] = 'c';
    if (fchmod(context->fd, 0644) != 0 || fcntl(context->fd, F_SETLK, &lock) != 0 ||
        ftruncate(context->fd, sizeof context->record) != 0 || save(context) != OK || rename(draft, path) != 0) {
        close(context->fd);
        return DEVICE_UNAVAILABLE;
    }
    return OK;
}

EXPORT int cuDevicePrimaryCtxRetain(struct context **context, int ordinal)
{
    READY(ordinal);
    int result = contexts[ordinal].users ? OK : open_context(&contexts[ordinal]);
    contexts[ordinal].users += result == OK;
    return *context = &contexts[ordinal], result;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int ordinal)
{
    READY(ordinal);
    if (contexts[ordinal].users == 0)
        return INVALID_CONTEXT;
    if (--contexts[ordinal].users == 0)
        close(contexts[ordinal].fd);
    return OK;
}

EXPORT int cuCtxSetCurrent(struct context *context)
{
    READY(0);
    return current = context, OK;
}

EXPORT int cuCtxCreate_v2(struct context **context, unsigned flags, int ordinal)
{
    (void)flags;
    int result = cuDevicePrimaryCtxRetain(context, ordinal);
    return result == OK ? cuCtxSetCurrent(*context) : result;
}

EXPORT int cuCtxDestroy_v2(struct context *context)
{
    return context ? cuDevicePrimaryCtxRelease_v2((int)(context - contexts)) : INVALID_VALUE;
}

#define IN_CONTEXT()                                                                                                   \
    do {                                                                                                               \
        READY(0);                                                                                                      \
        if (!current || !current->users)                                                                               \
            return INVALID_CONTEXT;                                                                                    \
        wait_until_running(current);                                                                                   \
    } while (0)

EXPORT int cuMemGetInfo_v2(size_t *available, size_t *total)
{
    IN_CONTEXT();
    machine_refresh(&machine, true);
    long long left = machine_free(&machine, current->device), size = machine.device[current->device].memory;
    limit_apply(&machine, current->device, &left, &size);
    *available = left > 0 ? (size_t)left : 0;
    *total = (size_t)size;
    return OK;
}

/* A device pointer here is the address of one of these. All the bytes of an allocation have one value. */
struct allocation {
    size_t size;
    unsigned char value;
};

EXPORT int cuMemAlloc_v2(uintptr_t *pointer, size_t size)
{
    size_t available, total;
    struct allocation *note;
    int result = cuMemGetInfo_v2(&available, &total);
    if (result != OK)
        return result;
    if (size > available || !(note = malloc(sizeof *note)))
        return OUT_OF_MEMORY;
    *note = (struct allocation){size, 0};
    *pointer = (uintptr_t)note;
    current->record.memory += (int64_t)size;
    return save(current);
}

EXPORT int cuMemFree_v2(uintptr_t pointer)
{
    IN_CONTEXT();
    if (!pointer)
        return INVALID_VALUE;
    current->record.memory -= (int64_t)((struct allocation *)pointer)->size;
    free((void *)pointer);
    return save(current);
}

/* This is the only call that counts as work. The GPU reports full utilization for a second after it. */
EXPORT int cuMemsetD8_v2(uintptr_t pointer, unsigned char value, size_t count)
{
    (void)count;
    IN_CONTEXT();
    if (pointer)
        ((struct allocation *)pointer)->value = value;
    current->record.busy_until_ms = now_ms() + BUSY_MS;
    return save(current);
}

EXPORT int cuMemcpyDtoH_v2(void *host, uintptr_t pointer, size_t count)
{
    IN_CONTEXT();
    memset(host, ((struct allocation *)pointer)->value, count);
    return OK;
}

EXPORT int cuCtxSynchronize(void)
{
    IN_CONTEXT();
    return OK;
}
