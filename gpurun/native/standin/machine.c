/* Reading the stand-in driver's state from the sandbox's folder. machine.h describes the files. */
#define _GNU_SOURCE
#include "machine.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

struct field {
    const char *key;
    size_t offset, text_size; /* A text_size of 0 means that the field is a number. */
};

#define NUMBER(type, member) {#member, offsetof(struct type, member), 0}
#define TEXT(type, member) {#member, offsetof(struct type, member), sizeof(((struct type *)0)->member)}

static const struct field driver_fields[] = {
    TEXT(machine, version), NUMBER(machine, cuda_version), NUMBER(machine, init_error), NUMBER(machine, count_error),
    NUMBER(machine, init_delay_ms), NUMBER(machine, hang), NUMBER(machine, crash), NUMBER(machine, old_driver),
    NUMBER(machine, nodes), NUMBER(machine, cuda_reversed), NUMBER(machine, nvml_starts_cuda),
    TEXT(machine, checkpoint_errors), NUMBER(machine, copy_delay_ms), NUMBER(machine, saved_memory_stays),
    {NULL, 0, 0},
};
static const struct field device_fields[] = {
    TEXT(device, uuid), TEXT(device, name), TEXT(device, unsupported), TEXT(device, errors), TEXT(device, near_cpus),
    TEXT(device, levels), TEXT(device, links), NUMBER(device, instance), NUMBER(device, memory),
    NUMBER(device, reserved), NUMBER(device, used), NUMBER(device, utilization), NUMBER(device, compute_mode),
    NUMBER(device, minor), NUMBER(device, mig), NUMBER(device, mig_slots), NUMBER(device, nvlink),
    NUMBER(device, pcie_switch), NUMBER(device, numa), NUMBER(device, numa_memory), NUMBER(device, lost),
    NUMBER(device, hang), NUMBER(device, display), NUMBER(device, temperature), NUMBER(device, power),
    NUMBER(device, persistence), NUMBER(device, recovery_action), NUMBER(device, rows_corrected),
    NUMBER(device, rows_uncorrected), NUMBER(device, remap_pending), NUMBER(device, remap_failed),
    NUMBER(device, ecc_errors), NUMBER(device, retirement_pending), NUMBER(device, clock_events),
    NUMBER(device, fabric_state), NUMBER(device, fabric_status), NUMBER(device, memory_limits), {NULL, 0, 0},
};
static const struct field process_fields[] = {
    NUMBER(process, pid), NUMBER(process, memory), NUMBER(process, kinds), NUMBER(process, utilization), {NULL, 0, 0},
};

bool sandbox_path(char *path, unsigned size, const char *name)
{
    const char *folder = getenv("GPURUN_SANDBOX");
    char library[PATH_MAX];
    Dl_info self;
    if (!folder && dladdr(driver_fields, &self) && realpath(self.dli_fname, library))
        folder = dirname(library);
    return folder && (unsigned)snprintf(path, size, "%s/%s", folder, name) < size;
}

int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int listed(const char *list, const char *key, int otherwise)
{
    size_t length = strlen(key);
    for (const char *at = list; (at = strstr(at, key)); at += length)
        if ((at == list || at[-1] == ' ') && at[length] == '=')
            return atoi(at + length + 1);
    return otherwise;
}

int state_of(const struct context_record *record)
{
    if (now_ms() < record->checkpoint.reached_ms)
        return record->checkpoint.state == CHECKPOINTED ? CHECKPOINTING : RESTORING;
    return (int)record->checkpoint.state;
}

/* Set the fields of `target` from tab-separated key=value pairs. */
static void fill(void *target, const struct field *fields, char *pairs)
{
    for (char *pair; (pair = strsep(&pairs, "\t\n"));) {
        const char *key = strsep(&pair, "=");
        for (const struct field *field = fields; pair && field->key; field++) {
            char *place = (char *)target + field->offset;
            if (strcmp(key, field->key) != 0)
                continue;
            if (field->text_size)
                snprintf(place, field->text_size, "%s", pair);
            else
                *(long long *)(void *)place = strtoll(pair, NULL, 10);
        }
    }
}

/* Whether access to the GPU's node is allowed. With no kernel driver behind it, an allowed open fails with ENXIO. */
static bool may_open(const struct device *device)
{
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%lld", device->minor);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    return fd >= 0 ? close(fd) == 0 : errno != EPERM && errno != EACCES;
}

/* Parse the file `machine`. The line of a MIG instance follows its parent's, and a process's follows its device's. */
static void read_description(struct machine *machine, FILE *file)
{
    char line[4096];
    int gpus = 0;
    bool fenced = false;
    memset(machine, 0, sizeof *machine);
    while (fgets(line, sizeof line, file)) {
        char *rest = line;
        const char *kind = strsep(&rest, "\t\n");
        if (strcmp(kind, "driver") == 0) {
            fill(machine, driver_fields, rest);
        } else if (strcmp(kind, "device") == 0 && machine->devices < MAX_DEVICES) {
            struct device *device = &machine->device[machine->devices++];
            fill(device, device_fields, rest);
            if (device->instance < 0)
                fenced = machine->nodes && !may_open(device);
            machine->devices -= fenced;
            device->index = device->instance < 0 && !fenced ? gpus++ : gpus - 1;
        } else if (strcmp(kind, "process") == 0 && !fenced && machine->devices && machine->processes < MAX_PROCESSES) {
            struct process *process = &machine->process[machine->processes++];
            fill(process, process_fields, rest);
            process->device = machine->devices - 1;
        }
    }
    machine->scripted = machine->processes;
}

static void read_context(struct machine *machine, int folder, const char *name)
{
    enum { UNLISTED = 2 };
    struct context_record record;
    /* Unlike F_GETLK, F_OFD_GETLK also finds a lock that this process holds. The kernel gives the holder's pid
     * in our PID namespace, or 0 if it is outside, as the real driver does. */
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    if (fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) {
        unlinkat(folder, name, 0);
    } else if (pread(fd, &record, sizeof record, 0) == sizeof record &&
               (machine->saved_memory_stays || state_of(&record) != CHECKPOINTED)) {
        if (machine->saved_memory_stays == UNLISTED && state_of(&record) == CHECKPOINTED)
            lock.l_pid = 0;
        for (int at = 0; at < machine->devices && machine->processes < MAX_PROCESSES; at++)
            if (strncmp(record.uuid, machine->device[at].uuid, sizeof record.uuid) == 0)
                machine->process[machine->processes++] =
                    (struct process){at, COMPUTE, lock.l_pid, record.memory, record.busy_until_ms > now_ms(), 0};
    }
    /* Closing any descriptor of a file drops the process's own lock on it, so our own files are kept open. */
    if (lock.l_type == F_UNLCK || lock.l_pid != getpid())
        close(fd);
}

bool machine_refresh(struct machine *machine, bool with_contexts)
{
    char path[PATH_MAX];
    struct stat status;
    if (!sandbox_path(path, sizeof path, "machine") || stat(path, &status) != 0)
        return false;
    int64_t stamp = status.st_ctim.tv_sec * 1000000000LL + status.st_ctim.tv_nsec + (int64_t)status.st_ino;
    if (stamp != machine->stamp) {
        FILE *file = fopen(path, "re");
        if (!file)
            return false;
        read_description(machine, file);
        fclose(file);
        machine->stamp = stamp;
    }
    DIR *contexts = with_contexts && sandbox_path(path, sizeof path, "contexts") ? opendir(path) : NULL;
    if (contexts) {
        machine->processes = machine->scripted;
        for (struct dirent *entry; (entry = readdir(contexts));)
            if (entry->d_name[0] != '.')
                read_context(machine, dirfd(contexts), entry->d_name);
        closedir(contexts);
    }
    return true;
}

long long machine_used(const struct machine *machine, int device)
{
    long long used = machine->device[device].used;
    for (int at = 0; at < machine->processes; at++)
        if (machine->process[at].device == device && machine->process[at].memory > 0)
            used += machine->process[at].memory;
    return used;
}

long long machine_free(const struct machine *machine, int device)
{
    return machine->device[device].memory - machine->device[device].reserved - machine_used(machine, device);
}
