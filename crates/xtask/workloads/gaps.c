/* Allocates in a loop. At each SIGUSR1 it prints the longest turn since the last one, in nanoseconds. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static volatile sig_atomic_t is_asked;

static void ask(int signal) { is_asked = 1; }

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(void) {
    signal(SIGUSR1, ask);
    is_asked = 1;
    for (long longest = 0;;) {
        if (is_asked) is_asked = 0, printf("%ld\n", longest), fflush(stdout), longest = 0;
        long start = now();
        for (int i = 0; i < 100; i++) {
            void *volatile block = malloc(32);
            free(block);
        }
        long turn = now() - start;
        if (turn > longest) longest = turn;
    }
}
