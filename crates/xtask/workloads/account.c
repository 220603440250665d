/* account FILE COMMAND...: runs the command, then writes the CPU seconds of everything that it
   started, waited for or not, and the wall-clock time at which the last of that ended. */
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static double seconds(struct timeval time) { return time.tv_sec + time.tv_usec / 1e6; }

int main(int count, char **arguments) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t command = fork();
    if (!command) execvp(arguments[2], arguments + 2), _exit(127);
    int status, command_status = 0;
    for (pid_t ended; (ended = wait(&status)) > 0;) if (ended == command) command_status = status;

    struct rusage used;
    struct timeval now;
    getrusage(RUSAGE_CHILDREN, &used);
    gettimeofday(&now, 0);
    FILE *file = fopen(arguments[1], "w");
    fprintf(file, "%f %f\n", seconds(used.ru_utime) + seconds(used.ru_stime), seconds(now));
    return fclose(file) || command_status;
}
