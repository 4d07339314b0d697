// What the benchmarks of two pinned processes share. It needs _GNU_SOURCE.
#pragma once
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define CHECK(x) ((x) ? (void)0 : (fprintf(stderr, "%s failed: %m\n", #x), exit(1)))

// In seconds.
static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static inline cpu_set_t allowed_cpus(void) {
    cpu_set_t allowed;
    CHECK(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) >= 2);
    return allowed;
}

// Binds this thread to the allowed CPU of that rank, so that taskset chooses the pair.
static inline void pin(const cpu_set_t *allowed, int rank) {
    int cpu = 0;
    while (!CPU_ISSET(cpu, allowed) || rank--) cpu++;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    CHECK(!sched_setaffinity(0, sizeof one, &one));
}
