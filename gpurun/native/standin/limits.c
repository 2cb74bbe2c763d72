/* The stand-in's limits on the GPU memory of cgroups. Each is a file that is named after its GPU and its cgroup. */
#define _GNU_SOURCE
#include "machine.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool cgroup_folder(int pid, char *folder, unsigned size)
{
    char line[PATH_MAX];
    bool found = false;
    snprintf(line, sizeof line, "/proc/%d/cgroup", pid);
    FILE *file = fopen(line, "re");
    while (file && !found && fgets(line, sizeof line, file))
        found = strncmp(line, "0::", 3) == 0;
    if (file)
        fclose(file);
    line[strcspn(line, "\n")] = '\0';
    const char *tree = access("/sys/fs/cgroup/unified", F_OK) == 0 ? "/sys/fs/cgroup/unified" : "/sys/fs/cgroup";
    return found && (unsigned)snprintf(folder, size, "%s%s", tree, line + 3) < size;
}

/* The name has the cgroup's inode, so a limit is gone with its cgroup. */
static FILE *open_limit(const struct device *device, const char *folder, const char *mode)
{
    char name[128], path[PATH_MAX];
    struct stat status;
    if (stat(folder, &status) != 0)
        return NULL;
    snprintf(name, sizeof name, "contexts/.limit-%s-%llu", device->uuid, (unsigned long long)status.st_ino);
    return sandbox_path(path, sizeof path, name) ? fopen(path, mode) : NULL;
}

bool limit_set(const struct device *device, const char *folder, long long limit)
{
    FILE *file = open_limit(device, folder, "we");
    return file && fprintf(file, "%lld\n", limit) > 0 && fclose(file) == 0;
}

long long limit_get(const struct device *device, const char *folder)
{
    long long limit = -1;
    FILE *file = open_limit(device, folder, "re");
    if (file && fscanf(file, "%lld", &limit) != 1)
        limit = -1;
    if (file)
        fclose(file);
    return limit;
}

long long limit_used(const struct machine *machine, int device, const char *folder)
{
    char other[PATH_MAX];
    size_t length = strlen(folder);
    long long used = 0;
    for (const struct process *each = machine->process; each < machine->process + machine->processes; each++)
        if (each->device == device && cgroup_folder((int)each->pid, other, sizeof other) &&
            strncmp(other, folder, length) == 0 && (other[length] == '/' || other[length] == '\0'))
            used += each->memory;
    return used;
}

/* The nearest limit counts, whatever those further up are. */
void limit_apply(const struct machine *machine, int device, long long *available, long long *total)
{
    char folder[PATH_MAX], *slash;
    if (!machine->device[device].memory_limits || !cgroup_folder(getpid(), folder, sizeof folder))
        return;
    long long limit;
    while ((limit = limit_get(&machine->device[device], folder)) < 0 && (slash = strrchr(folder, '/')))
        *slash = '\0';
    if (limit >= 0) {
        long long left = limit - limit_used(machine, device, folder);
        *available = left < *available ? left : *available;
        *total = limit;
    }
}
