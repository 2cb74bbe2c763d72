/* A job that finds out, with no look at the ledger, whether it was granted more than there is.
 *
 *     judge FOLDER SIXTHS MILLISECONDS [worker | cuda | suspendable | nest COMMAND ...]
 *
 * It locks a file named after each of its GPUs: the whole file if SIXTHS is -1, or else a shared byte and that many of
 * six others. It appends a line to FOLDER/verdicts, and holds the locks until its last process has ended.
 * A suspendable job could not give locks back, so it holds none, and looks for others whenever it may use its GPU.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int lock(int fd, short kind, int start, int length)
{
    return fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = kind, .l_start = start, .l_len = length}) == 0;
}

static int take(int fd, int sixths)
{
    if (sixths < 0)
        return lock(fd, F_WRLCK, 0, 7);
    int mine = 0;
    for (int at = 0; at < 18 && sixths; at++) /* Round again, as others come and go while we look. */
        if (!(mine & 1 << at % 6) && lock(fd, F_WRLCK, 1 + at % 6, 1))
            mine |= 1 << at % 6, sixths--;
    return sixths == 0 && lock(fd, F_RDLCK, 0, 1);
}

static int openable(void)
{
    int count = 0;
    for (char path[] = "/dev/nvidia0"; path[11] <= '9'; path[11]++)
        count += open(path, O_RDONLY) >= 0 || errno == ENXIO;
    return count;
}

static int is_taken(int fd)
{
    struct flock lock = {.l_type = F_WRLCK, .l_len = 7};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* A CUDA call blocks while the job is suspended. Another job of this kind shows by the memory of its context. */
static const char *work_in_turns(int fd, int milliseconds)
{
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
    int (*get_info)(size_t *, size_t *) = (int (*)(size_t *, size_t *))dlsym(cuda, "cuMemGetInfo_v2");
    size_t alone, available, total;
    if (((int (*)(unsigned))dlsym(cuda, "cuInit"))(0) ||
        ((int (*)(void **, unsigned, int))dlsym(cuda, "cuCtxCreate_v2"))(&context, 0, 0) || get_info(&alone, &total))
        return "ran without its GPU, which was lost";
    for (; milliseconds > 0; milliseconds -= 10) {
        int was_taken = is_taken(fd);
        if (get_info(&available, &total))
            return "NOT-RESTORED";
        if ((was_taken && is_taken(fd)) || available != alone)
            return "DOUBLE-BOOKED";
        usleep(10000);
    }
    return "ran in turns";
}

int main(int count, char **words)
{
    char path[PATH_MAX];
    const char *how = count > 4 ? words[4] : "", *verdict = "ran";
    if (strcmp(how, "cuda") == 0)
        ((int (*)(unsigned))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(0);
    if (!getenv("GPURUN_UUIDS")) /* The guard lets a program run if gpurun fails. */
        return 0;
    int gpus = 0, held[16];
    const char *within = getenv("JUDGE_WITHIN");
    for (char *rest = strdup(getenv("GPURUN_UUIDS")), *uuid; (uuid = strsep(&rest, ",")); gpus++) {
        snprintf(path, sizeof path, "%s/%s%s", words[1], uuid, within ? within : "");
        held[gpus] = open(path, O_RDWR | (within ? O_CREAT : 0), 0600);
        if (strcmp(how, "suspendable") == 0)
            verdict = work_in_turns(held[gpus], atoi(words[3]));
        else if (!take(held[gpus], atoi(words[2])))
            verdict = "DOUBLE-BOOKED";
    }
    if (getenv("JUDGE_FENCE") && openable() != gpus)
        verdict = "WRONGLY-FENCED";
    snprintf(path, sizeof path, "%s/verdicts", words[1]);
    dprintf(open(path, O_WRONLY | O_APPEND), "%s job %s on %s\n", verdict, getenv("GPURUN_JOB"), getenv("GPURUN_UUIDS"));

    if (strcmp(how, "nest") == 0) {
        snprintf(path, sizeof path, ".%d.%s", getuid(), getenv("GPURUN_JOB"));
        setenv("JUDGE_WITHIN", path, 1);
        execvp(words[5], words + 5);
    }
    if (strcmp(how, "worker") == 0) { /* It outlives the command, in a session of its own, with only our locks open. */
        if (fork() > 0)
            return 0;
        setsid();
        for (int fd = 0; fd < 1024; fd++)
            if (fd < held[0] || fd > held[gpus - 1])
                close(fd);
    }
    return strcmp(how, "suspendable") == 0 ? 0 : usleep((useconds_t)atoi(words[3]) * 1000);
}
