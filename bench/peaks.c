// Prints what one machine can do on the given number of threads: floating-point operations a
// second, 8-bit integer operations a second, and bytes read from memory a second.

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined __AVX512VNNI__
#define WIDTH 64
#define FMA "vfmadd231ps %1, %1, %0"
#define DOT "vpdpbusd %1, %1, %0"
#else
#define WIDTH 32
#define FMA "vfmadd231ps %1, %1, %0"
#define DOT "vpmaddubsw %1, %0, %0"
#endif

typedef int vector __attribute__((vector_size(WIDTH)));

// Enough independent sums to hide an instruction's latency, and far more bytes than a cache holds.
enum { SUMS = 12, STEPS = 5000000, ROUNDS = 9, STREAMS = 4, BYTES = 1 << 29 };

#define REPEAT(instruction)                                          \
    vector sums[SUMS] = {0}, zero = {0};                             \
    for (int step = 0; step < STEPS; step++)                         \
        _Pragma("GCC unroll 12") for (int sum = 0; sum < SUMS; sum++) \
            __asm__ volatile(instruction : "+v"(sums[sum]) : "v"(zero));

static vector *memory;

static double floats(void) {
    REPEAT(FMA)
    return 2.0 * WIDTH / 4 * SUMS * STEPS;
}

static double integers(void) {
    REPEAT(DOT)
    return 2.0 * WIDTH * SUMS * STEPS;
}

// A core fetches several streams faster than one.
static double reads(void) {
    long length = BYTES / WIDTH / omp_get_num_threads() / STREAMS;
    vector *own = memory + omp_get_thread_num() * STREAMS * length, sum = {0};
    for (long at = 0; at < length; at++)
        for (int stream = 0; stream < STREAMS; stream++) sum += own[stream * length + at];
    __asm__ volatile("" : : "v"(sum));
    return (double)WIDTH * STREAMS * length;
}

static double best(double (*work)(void), int threads) {
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double done = 0, began = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : done)
        done += work();
        double rate = done / (omp_get_wtime() - began);
        best = rate > best ? rate : best;
    }
    return best;
}

int main(int count, char **arguments) {
    int threads = count > 1 ? atoi(arguments[1]) : 1;
    memory = aligned_alloc(1 << 21, BYTES);
    if (!memory) return 1;
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    printf("%g %g %g\n", best(floats, threads), best(integers, threads), best(reads, threads));
}
