// Calls `handle`, which computes for about as many microseconds as the first argument says, as often as the
// second says. Prints the CPU time that it took.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static volatile unsigned long sink;

__attribute__((noipa)) void handle(long microseconds) {
    unsigned long state = sink;
    for (long step = 0; step < 700 * microseconds; step++) state = state * 6364136223846793005 + (state >> 29);
    sink = state + 1;
}

int main(int count, char **arguments) {
    long microseconds = atol(arguments[1]), calls = atol(arguments[2]);
    clock_t began = clock();
    for (long call = 0; call < calls; call++) handle(microseconds);
    printf("cpu %.0f\n", (clock() - began) * (1e9 / CLOCKS_PER_SEC));
}
