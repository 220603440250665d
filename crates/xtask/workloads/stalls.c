/* `stalls N` spins on N threads for two seconds, 30 frames deep, and prints the share of their time
   that passed in gaps. That shows a slowdown of a percent on a machine whose speed varies by more. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const double SECONDS = 2, GAP = 2e-6;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((noipa)) static void descend(int depth, double *stalled) {
    if (depth > 0) descend(depth - 1, stalled);
    else
        for (double last = now(), end = last + SECONDS, time; last < end; last = time)
            if ((time = now()) - last > GAP) *stalled += time - last;
    __asm__ volatile("");
}

static void *spin(void *stalled) {
    descend(30, stalled);
    return 0;
}

int main(int count, char **arguments) {
    int threads = atoi(arguments[1]);
    pthread_t thread[threads];
    double stalled[threads], sum = 0;
    for (int index = 0; index < threads; index++) stalled[index] = 0, pthread_create(&thread[index], 0, spin, &stalled[index]);
    for (int index = 0; index < threads; index++) pthread_join(thread[index], 0), sum += stalled[index];
    printf("%f\n", sum / threads / SECONDS);
}
