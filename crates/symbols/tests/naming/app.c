#include <stdlib.h>
#include <string.h>

static inline __attribute__((always_inline)) void mix(volatile long *state) {
    __asm__ volatile(".globl probe\nprobe: nop"); /* line 5 */
    *state = *state * 31 + 7;
}

static inline __attribute__((always_inline)) void step(volatile long *state) {
    mix(state); /* line 10 */
}

__attribute__((noinline)) long exported(long seed) {
    return seed * 3 + (long)strlen(getenv("HOME"));
}

static __attribute__((noinline, noclone)) long hidden(long rounds) {
    volatile long state = rounds;
    step(&state); /* line 19 */
    return state + SEED;
}

int main(int count, char **arguments) {
    return exported(count) + hidden(count) == 0;
}
