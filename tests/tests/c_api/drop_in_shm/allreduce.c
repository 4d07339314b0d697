// Sums vectors over all ranks, and checks every element at every rank. While the ranks still hold
// their QPs, rank 0 runs a command.
//
//   allreduce BYTES COMMAND
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint64_t term(int rank, size_t at) {
    return (at + 1) * 0x9e3779b97f4a7c15 >> rank;
}

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void reduce(int rank, int ranks, size_t count) {
    uint64_t *terms = calloc(count, sizeof *terms), *sums = calloc(count, sizeof *sums);
    if (!terms || !sums) fail("out of memory");
    for (size_t at = 0; at < count; at++) terms[at] = term(rank, at);
    MPI_Allreduce(terms, sums, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (size_t at = 0; at < count; at++) {
        for (int other = 0; other < ranks; other++) sums[at] -= term(other, at);
        if (sums[at]) fail("a sum is wrong");
    }
    free(terms);
    free(sums);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 3) fail("usage: allreduce BYTES COMMAND");

    // UCX sends the short ones inline or through its own buffers, and reads the long ones.
    for (size_t count = atol(argv[1]) / sizeof(uint64_t); count; count /= 32) reduce(rank, ranks, count);
    fprintf(stderr, "rank %d of %d has the right sums\n", rank, ranks);

    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank && system(argv[2])) fail("the command failed");
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
