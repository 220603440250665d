/* Calls malloc and free in a loop, 22 frames deep, from two call sites in turn. */
#include <stdlib.h>

__attribute__((noipa)) static void pair(size_t size) {
    void *volatile block = malloc(size);
    free(block);
}

__attribute__((noipa, optimize("no-optimize-sibling-calls"))) static void descend(int frames, long pairs) {
    if (frames) {
        descend(frames - 1, pairs);
        return;
    }
    for (long i = 0; i < pairs; i += 2) pair(32), pair(96);
}

int main(int count, char **arguments) {
    descend(16, atol(arguments[1]));
    return 0;
}
