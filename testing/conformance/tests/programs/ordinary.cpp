// Each kind of memory that a C or C++ program sends from, with threads and OpenMP about.
#include "probe.h"
#include <thread>
#include <vector>

static char zeroed[1 << 20], initialised[PROBE_LEN] = {1};

int main() {
    char stack[PROBE_LEN];
    std::vector<char> small(PROBE_LEN), large(64 << 20);
    bool all = true;
    for (char *buffer : {zeroed, initialised, stack, small.data(), large.data()})
        all &= probe_is_cached(buffer) != 0;
    std::thread([&] { all &= probe_is_cached(std::vector<char>(PROBE_LEN).data()) != 0; }).join();
#pragma omp parallel for num_threads(3)
    for (size_t i = 0; i < large.size(); i += 4096) large[i] = 1;
    if (all) probe_end_with_hits(large.data());
    return 1;
}
