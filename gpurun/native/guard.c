/* The guard. libcuda loads the library named in CUDA_INJECTION64_PATH, and calls it inside cuInit, before it reads the
 * mask. This library runs the script `ask` in its own folder, and follows the script's answer. It does nothing if it
 * was NVML that called cuInit.
 *
 * The answer is a series of records, each of which ends in NUL:
 *
 *     ENAME=value    Set this variable.
 *     Pcode          Run this Python code, which updates Python's own copy of the environment.
 *     Xstatus        The last record. Continue if the status is 0, and otherwise exit with it.
 *
 * The descriptor of the lease's lock may be sent along with the answer.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define LOCK_FD 500

static char answer[1 << 16], script[PATH_MAX];
static volatile sig_atomic_t interrupted;
static const int interrupts[] = {SIGINT, SIGTERM};

static void note(int number)
{
    interrupted = number;
}

/* Catch SIGINT and SIGTERM during the wait, to raise them again afterwards. The program's own handler might only set
 * a flag that nothing checks until cuInit returns. Other signals, such as SIGCHLD, must not end the wait. */
static void borrow_interrupts(struct sigaction *saved)
{
    struct sigaction ours = {.sa_handler = note};
    for (int at = 0; at < 2; at++)
        if (sigaction(interrupts[at], NULL, &saved[at]) == 0 && saved[at].sa_handler != SIG_IGN)
            sigaction(interrupts[at], &ours, NULL);
}

/* Start the script with its standard output on `channel`. Returns its pid, or -1. */
static pid_t start(int channel, bool too_late)
{
    Dl_info self;
    pid_t pid = -1;
    posix_spawn_file_actions_t actions;
    char *slash = dladdr(answer, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (!slash || snprintf(script, sizeof script, "%.*s/ask", (int)(slash - self.dli_fname), self.dli_fname) >= PATH_MAX)
        return -1;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, channel, 1);
    posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
    char *words[] = {"sh", script, too_late ? "too-late" : NULL, NULL};
    if (posix_spawn(&pid, "/bin/sh", &actions, NULL, words, environ) != 0)
        pid = -1;
    posix_spawn_file_actions_destroy(&actions);
    return pid;
}

/* Read the answer, and return its length. A signal may go to another thread without interrupting poll, so the timeout
 * makes sure that `interrupted` is checked regularly. */
static size_t receive(int channel)
{
    size_t length = 0;
    while (!interrupted && length < sizeof answer - 1) {
        union { struct cmsghdr header; char space[CMSG_SPACE(sizeof(int))]; } control;
        struct iovec rest = {answer + length, sizeof answer - 1 - length};
        struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
        if (poll(&(struct pollfd){channel, POLLIN, 0}, 1, 200) <= 0)
            continue;
        ssize_t got = recvmsg(channel, &message, 0);
        if (got == 0 || (got < 0 && errno != EINTR))
            break;
        if (got > 0 && CMSG_FIRSTHDR(&message)) {
            int lock;
            memcpy(&lock, CMSG_DATA(&control.header), sizeof lock);
            if (fcntl(lock, F_DUPFD, LOCK_FD) >= 0)
                close(lock);
        }
        length += got > 0 ? (size_t)got : 0;
    }
    return length;
}

static int run_python(void *code)
{
    int (*run)(const char *, void *) = (int (*)(const char *, void *))dlsym(RTLD_DEFAULT, "PyRun_SimpleStringFlags");
    if (run)
        run(code, NULL);
    return 0;
}

/* If this is a Python process, run `code` in it: now if this thread holds the interpreter's lock, and otherwise later.
 * Taking the lock here could deadlock with a thread that holds it and waits for cuInit. */
static void tell_python(char *code)
{
    int (*running)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    int (*locked)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Check");
    int (*later)(int (*)(void *), void *) = (int (*)(int (*)(void *), void *))dlsym(RTLD_DEFAULT, "Py_AddPendingCall");
    if (running && locked && later && running())
        (void)(locked() ? run_python(code) : later(run_python, code));
}

/* Carry out the answer's records. Returns the status in the last one, or -1 if the answer was cut short. */
static int obey(size_t length)
{
    for (char *record = answer; record < answer + length; record += strlen(record) + 1) {
        char *equals = strchr(record, '=');
        if (record[0] == 'X')
            return atoi(record + 1);
        if (record[0] == 'P')
            tell_python(record + 1);
        if (record[0] == 'E' && equals) {
            *equals = '\0';
            setenv(record + 1, equals + 1, 1);
            *equals = '=';
        }
    }
    return -1;
}

/* Whether NVML is starting CUDA, as it may do for nvidia-smi and other programs that only monitor the GPUs. */
static bool called_by_nvml(void)
{
    void *frames[64];
    Dl_info library;
    for (int count = backtrace(frames, 64), at = 0; at < count; at++)
        if (dladdr(frames[at], &library) && library.dli_fname && strstr(library.dli_fname, "libnvidia-ml.so"))
            return true;
    return false;
}

/* Whether CUDA has started already, so that a new mask would have no effect. */
static bool cuda_has_started(void)
{
    int count;
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int (*count_devices)(int *) = cuda ? (int (*)(int *))dlsym(cuda, "cuDeviceGetCount") : NULL;
    return count_devices && count_devices(&count) == 0;
}

__attribute__((visibility("default"))) int InitializeInjection(void)
{
    static bool nvml_came_first; /* The library is linked with -z nodelete, so this outlasts libcuda's dlclose. */
    if (called_by_nvml()) {
        nvml_came_first = true;
        return 0; /* After a failure, libcuda calls again at the next cuInit, which may be the program's own. */
    }
    bool too_late = nvml_came_first && cuda_has_started();
    int ends[2];
    size_t length = 0;
    struct sigaction saved[2];
    borrow_interrupts(saved);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) {
        pid_t helper = start(ends[1], too_late);
        close(ends[1]);
        length = receive(ends[0]);
        close(ends[0]);
        if (helper > 0 && interrupted)
            kill(helper, SIGKILL);
        while (helper > 0 && waitpid(helper, NULL, 0) < 0 && errno == EINTR)
            continue;
    }
    for (int at = 0; at < 2; at++)
        sigaction(interrupts[at], &saved[at], NULL);

    int status = obey(length);
    if (interrupted) {
        if (status != 0) /* Without a lease the program gets no GPU, even if it survives the signal. */
            setenv("CUDA_VISIBLE_DEVICES", "", 1);
        kill(getpid(), interrupted);
    } else if (status < 0) {
        fprintf(stderr, "gpurun: the guard's script %s failed, so this program runs without a lease.\n", script);
    } else if (status > 0) {
        fflush(NULL);
        _exit(status);
    }
    return 1;
}
