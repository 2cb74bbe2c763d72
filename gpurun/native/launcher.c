/* The setuid launcher. It starts gpurun's root-owned keeper, and nothing else.
 *
 * The caller chose everything that this process inherits, so nothing is kept but two Unix sockets: the request on
 * descriptor 0, and notices on 2. The keeper learns who called from its arguments, which come from the kernel:
 *
 *     PYTHON -I -S KEEPER uid gid [group ...]
 *
 * PYTHON, KEEPER and LAUNCHER are absolute paths, compiled in. No argument is ever read, as there may be none.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#define CHECK(call) ((call) < 0 ? fail("the launcher failed at " #call, errno) : (void)0)

static uid_t caller;
static gid_t groups[NGROUPS_MAX];
static char numbers[NGROUPS_MAX + 2][11];
static char *arguments[NGROUPS_MAX + 7] = {PYTHON, "-I", "-S", KEEPER};
static char *const environment[] = {"LC_ALL=C.UTF-8", NULL};

/* `least` is in the units of bash's ulimit, and `unit` converts it to the kernel's. */
#define AT_LEAST(least, unit, unit_name, flag, name)                                                                   \
    (rlim_t)(least) * (unit),                                                                                          \
        "the hard limit on " name " (ulimit " flag ") must be at least " #least unit_name ", because root's keeper "   \
        "inherits it and root cannot raise it here.\nStart gpurun from a shell or a service that has a higher limit"

/* The keeper's soft limits. Below `least`, it could fail while it holds a lease, which would then have no time limit. */
static const struct limit {
    int resource;
    rlim_t wanted, least;
    const char *refusal;
} limits[] = {
    {RLIMIT_CPU, RLIM_INFINITY, AT_LEAST(3600, 1, " seconds", "-t", "CPU time")},
    /* A history file is rotated only after it has passed 8 MiB. */
    {RLIMIT_FSIZE, RLIM_INFINITY, AT_LEAST(9216, 1024, " KiB", "-f", "file size")},
    /* The driver is read in several threads, whose stacks count towards the next two. */
    {RLIMIT_DATA, RLIM_INFINITY, AT_LEAST(1048576, 1024, " KiB", "-d", "data size")},
    {RLIMIT_AS, RLIM_INFINITY, AT_LEAST(2097152, 1024, " KiB", "-v", "virtual memory")},
    {RLIMIT_STACK, 8 << 20, AT_LEAST(2048, 1024, " KiB", "-s", "stack size")},
    {RLIMIT_NOFILE, 16384, AT_LEAST(256, 1, "", "-n", "open files")},
    {RLIMIT_NPROC, RLIM_INFINITY, 0, NULL}, /* Linux does not apply this limit to the machine's root. */
    {RLIMIT_CORE, 0, 0, NULL},
};

/* Descriptor 2 may be any file of the caller's choosing, so it is written with the caller's rights alone. */
static _Noreturn void fail(const char *what, int error)
{
    if (setresuid(caller, caller, caller) == 0)
        dprintf(2, "gpurun: %s%s%s.\n", what, error ? ": " : "", error ? strerror(error) : "");
    _exit(125);
}

static const char *why_not_root(void)
{
    struct statvfs mount;
    struct stat file;
    if (prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1)
        return "the launcher cannot become root, because this process has no_new_privs";
    if (statvfs(LAUNCHER, &mount) == 0 && (mount.f_flag & ST_NOSUID))
        return "the launcher cannot become root, because its file system is mounted nosuid";
    if (stat(LAUNCHER, &file) == 0 && (file.st_uid != 0 || !(file.st_mode & S_ISUID)))
        return "the launcher is not setuid root, or this is a user namespace";
    return "the launcher cannot become root under a debugger or a tracer";
}

static int is_unix_stream(int fd)
{
    int domain, type;
    socklen_t size = sizeof(int);
    return getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain == AF_UNIX &&
           getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_STREAM;
}

/* Save the caller's ids as the keeper's arguments, then become root. All three uids must be root's, or the caller
 * could stop and kill the keeper. */
static void become_root(void)
{
    uid_t real, effective, saved;
    gid_t real_group, effective_group, saved_group;
    int count = getgroups(NGROUPS_MAX, groups);
    CHECK(count);
    for (int at = 0; at < count + 2; at++) {
        unsigned id = at == 0 ? caller : at == 1 ? getgid() : groups[at - 2];
        CHECK(snprintf(numbers[at], sizeof numbers[at], "%u", id));
        arguments[4 + at] = numbers[at];
    }
    CHECK(setgroups(0, NULL));
    CHECK(setresgid(0, 0, 0));
    CHECK(setresuid(0, 0, 0));
    CHECK(getresuid(&real, &effective, &saved));
    CHECK(getresgid(&real_group, &effective_group, &saved_group));
    if (real || effective || saved || real_group || effective_group || saved_group || getgroups(0, NULL))
        fail("the launcher did not become root", 0);
}

/* Ignoring a signal discards it if it is pending. EINVAL comes only from signals that cannot be changed. */
static void reset_signals(void)
{
    sigset_t none;
    for (int timer = ITIMER_REAL; timer <= ITIMER_PROF; timer++)
        CHECK(setitimer(timer, &(struct itimerval){0}, NULL));
    for (int number = 1; number < NSIG; number++)
        if ((signal(number, SIG_IGN) == SIG_ERR || signal(number, SIG_DFL) == SIG_ERR) && errno != EINVAL)
            fail("the launcher cannot reset a signal", errno);
    CHECK(sigemptyset(&none));
    CHECK(sigprocmask(SIG_SETMASK, &none, NULL));
}

/* Only a root with CAP_SYS_RESOURCE can raise a hard limit. Without it, the keeper gets the caller's hard limit. */
static void set_limit(const struct limit *limit)
{
    struct rlimit inherited;
    CHECK(getrlimit(limit->resource, &inherited));
    rlim_t hard = inherited.rlim_max, soft = limit->wanted;
    if (limit->resource == RLIMIT_NOFILE && hard > soft)
        soft = hard;
    if (setrlimit(limit->resource, &(struct rlimit){soft, soft > hard ? soft : hard}) == 0)
        return;
    if (hard < limit->least)
        fail(limit->refusal, 0);
    CHECK(setrlimit(limit->resource, &(struct rlimit){hard, hard}));
}

static void close_the_rest(void)
{
    DIR *open_files = opendir("/proc/self/fd");
    if (!open_files)
        fail("the launcher cannot list /proc/self/fd", errno);
    for (struct dirent *entry; errno = 0, (entry = readdir(open_files));)
        if (atoi(entry->d_name) > 2 && atoi(entry->d_name) != dirfd(open_files))
            close(atoi(entry->d_name)); /* Linux closes it even where it reports an error. */
    if (errno || closedir(open_files) < 0)
        fail("the launcher cannot list /proc/self/fd", errno);
}

int main(void)
{
    int null, started[2];
    caller = getuid();
    for (int fd = 0; fd <= 2; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            _exit(125);
    if (geteuid() != 0)
        fail(why_not_root(), 0);
    if (!is_unix_stream(0))
        fail("this launcher is for gpurun and gpuctl to call", 0);
    become_root();
    reset_signals();
    for (size_t at = 0; at < sizeof limits / sizeof *limits; at++)
        set_limit(&limits[at]);
    CHECK(prctl(PR_SET_TIMERSLACK, 50000UL, 0, 0, 0)); /* The default. An hour of slack would delay a time limit. */
    CHECK(syscall(SYS_ioprio_set, 1 /* IOPRIO_WHO_PROCESS */, 0, 0));
    umask(022);
    CHECK(chdir("/"));
    close_the_rest();
    CHECK(null = open("/dev/null", O_RDWR | O_CLOEXEC));
    CHECK(dup2(null, 1));

    /* The keeper must not be the caller's child or share its terminal, since Ctrl-Z stops even a root process. */
    CHECK(pipe2(started, O_CLOEXEC));
    pid_t keeper = fork();
    CHECK(keeper);
    if (keeper > 0) { /* The pipe closes when the child execs, or after it has reported a failure. */
        CHECK(close(started[1]));
        CHECK(read(started[0], &(char){0}, 1));
        return 0;
    }
    CHECK(setsid());
    if (!is_unix_stream(2))
        CHECK(dup2(null, 2));
    execve(PYTHON, arguments, environment);
    fail("the launcher cannot start " PYTHON, errno);
}
