/* A library that holds a program back until a byte of input comes, so that it can be joined first. */
#include <unistd.h>

__attribute__((constructor)) static void wait_for_input(void) {
    char byte;
    if (write(1, "\n", 1) != 1 || read(0, &byte, 1) != 1) _exit(1);
}
