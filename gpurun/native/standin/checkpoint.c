/* The stand-in's cuCheckpointProcess calls. They change the state in the files of another process's contexts. */
#define _GNU_SOURCE
#include "machine.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, OPERATING_SYSTEM = 304, ILLEGAL_STATE = 401, NOT_PERMITTED = 800 };
enum { HANGS = -1 };

int cuDeviceGetCount(int *count);

static struct machine machine;

/* The contexts of the process that a call is about. */
struct target {
    int count, fd[MAX_DEVICES];
    struct context_record record[MAX_DEVICES];
};

static bool file_has(const char *path, const char *text)
{
    char contents[1024] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool has = fd >= 0 && read(fd, contents, sizeof contents - 1) > 0 && strstr(contents, text);
    if (fd >= 0)
        close(fd);
    return has;
}

/* In the real driver a thread of the process does the work, so nothing happens while that is stopped or frozen. */
static bool is_stopped(int pid)
{
    char folder[PATH_MAX], path[PATH_MAX + 32];
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    if (file_has(path, "State:\tT"))
        return true;
    if (!cgroup_folder(pid, folder, sizeof folder))
        return false;
    snprintf(path, sizeof path, "%s/cgroup.events", folder);
    return file_has(path, "frozen 1");
}

static void close_target(const struct target *target)
{
    for (int at = 0; at < target->count; at++)
        close(target->fd[at]);
}

static int open_target(int pid, const char *call, struct target *target)
{
    char path[PATH_MAX];
    int error = OK;
    target->count = 0;
    while (machine_refresh(&machine, false) &&
           ((error = listed(machine.checkpoint_errors, call, OK)) == HANGS || is_stopped(pid)))
        usleep(20000);
    if (kill(pid, 0) != 0)
        return OPERATING_SYSTEM;
    DIR *contexts = sandbox_path(path, sizeof path, "contexts") ? opendir(path) : NULL;
    for (struct dirent *entry; contexts && target->count < MAX_DEVICES && (entry = readdir(contexts));) {
        struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
        struct context_record *record = &target->record[target->count];
        int fd = entry->d_name[0] == '.' ? -1 : openat(dirfd(contexts), entry->d_name, O_RDWR | O_CLOEXEC);
        if (fd >= 0 && fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK && lock.l_pid == pid &&
            pread(fd, record, sizeof *record, 0) == sizeof *record)
            target->fd[target->count++] = fd;
        else if (fd >= 0)
            close(fd);
    }
    if (contexts)
        closedir(contexts);
    return error ? error : target->count ? OK : NOT_INITIALIZED;
}

/* A copy goes on if its caller is killed, so the time of its end is stored with the state that it leads to. */
static int set_state(const struct target *target, int state, long long delay_ms, bool is_lost)
{
    struct checkpoint checkpoint = {state, now_ms() + delay_ms, is_lost};
    for (int at = 0; at < target->count; at++)
        if (pwrite(target->fd[at], &checkpoint, sizeof checkpoint, offsetof(struct context_record, checkpoint)) < 0)
            return OPERATING_SYSTEM;
    while (now_ms() < checkpoint.reached_ms)
        usleep(10000);
    return OK;
}

static bool fits(const struct target *target)
{
    machine_refresh(&machine, true);
    for (const struct context_record *record = target->record; record < target->record + target->count; record++)
        for (int at = 0; at < machine.devices; at++)
            if (strcmp(record->uuid, machine.device[at].uuid) == 0 && record->memory > machine_free(&machine, at))
                return false;
    return true;
}

/* Restore needs persistence mode, or a caller that has started CUDA. If it fails, the process is lost. */
static int restore(const struct target *target)
{
    int count, error = machine.init_delay_ms && cuDeviceGetCount(&count) != OK ? NOT_PERMITTED : OK;
    if (error == OK)
        error = target->record[0].checkpoint.is_lost ? OPERATING_SYSTEM : fits(target) ? OK : OUT_OF_MEMORY;
    if (error == OK)
        return set_state(target, LOCKED, machine.copy_delay_ms, false);
    return set_state(target, CHECKPOINTED, 0, true), error;
}

static int change(int pid, const char *call, int from, int to)
{
    struct target target;
    int result = open_target(pid, call, &target);
    if (result == OK && state_of(&target.record[0]) != from)
        result = ILLEGAL_STATE;
    if (result == OK && from == CHECKPOINTED)
        result = restore(&target);
    else if (result == OK)
        result = set_state(&target, to, to == CHECKPOINTED ? machine.copy_delay_ms : 0, false);
    close_target(&target);
    return result;
}

#define CHANGE(call, from, to)                                                                                         \
    EXPORT int cuCheckpointProcess##call(int pid, void *arguments)                                                     \
    {                                                                                                                  \
        (void)arguments;                                                                                               \
        return change(pid, #call, from, to);                                                                           \
    }

CHANGE(Lock, RUNNING, LOCKED)
CHANGE(Checkpoint, LOCKED, CHECKPOINTED)
CHANGE(Restore, CHECKPOINTED, LOCKED)
CHANGE(Unlock, LOCKED, RUNNING)

EXPORT int cuCheckpointProcessGetState(int pid, int *state)
{
    struct target target;
    int result = open_target(pid, "GetState", &target);
    if (result == OK)
        *state = state_of(&target.record[0]);
    close_target(&target);
    return result;
}
