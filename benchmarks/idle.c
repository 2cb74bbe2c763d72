/* idle COUNT: becomes COUNT processes, prints a line, and sleeps until standard input is closed. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int wait_for_input(void)
{
    char byte;
    return read(STDIN_FILENO, &byte, 1) < 0;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return 2;
    for (int count = atoi(argv[1]); count > 1; count--) {
        pid_t pid = fork();
        if (pid < 0) {
            perror("idle: fork");
            return 1;
        }
        if (pid == 0) {
            close(STDOUT_FILENO); /* If a later fork fails, the benchmark must see the end of the output. */
            return wait_for_input();
        }
    }
    if (puts("ready") < 0 || fflush(stdout) != 0)
        return 1;
    return wait_for_input();
}
