// Each step makes 8 dependent reads of a 32 MB array. With the argument 1 it also replaces one of 4,096 small blocks.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WORDS = 1 << 23, STEPS = 400000, BLOCKS = 4096 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv) {
    static void *volatile blocks[BLOCKS];
    int allocates = argc > 1 && atoi(argv[1]);
    unsigned *words = malloc(WORDS * sizeof *words), at = 0;
    for (unsigned i = 0; i < WORDS; i++) words[i] = (i * 1664525 + 1013904223) % WORDS;
    double start = now();
    for (int step = 0; step < STEPS; step++) {
        for (int read = 0; read < 8; read++) at = words[at];
        if (allocates) free(blocks[at % BLOCKS]), blocks[at % BLOCKS] = malloc(16 + at % 128);
    }
    printf("step-ns %.1f\n", (now() - start) / STEPS);
    return at == WORDS;
}
