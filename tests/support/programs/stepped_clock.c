/* Preloaded, it adds the number in the file STEP to the time of day, which no namespace can change. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time)
{
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    long long step;
    int fd = clock == CLOCK_REALTIME ? open(STEP, O_RDONLY | O_CLOEXEC) : -1;
    if (fd >= 0 && read(fd, &step, sizeof step) == sizeof step)
        time->tv_sec += step;
    if (fd >= 0)
        close(fd);
    return result;
}
