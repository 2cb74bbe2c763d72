/* stamp FILE MILLISECONDS: sleeps, then appends when it started and ended. A job that adds almost nothing to a gap. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    double started = now();
    FILE *file = argc == 3 ? fopen(argv[1], "a") : NULL;
    if (!file)
        return 2;
    usleep((useconds_t)atoi(argv[2]) * 1000);
    fprintf(file, "%f %f\n", started, now());
    return fclose(file) != 0;
}
