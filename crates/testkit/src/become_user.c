// Runs a command as the emulated machine's ordinary user. Its BusyBox has no `su`.
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc > 1 && setgid(1000) == 0 && setuid(1000) == 0)
        execvp(argv[1], argv + 1);
    return 127;
}
