// Moves the contents of vectors through cached pins, with owning wrappers around the C interface.
//
//     cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && build/send
#include "../c/pins.h"
#include <iostream>
#include <malloc.h>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <vector>

using Cache = std::unique_ptr<mrcache_t, decltype(&mrcache_close)>;
using Handle = std::unique_ptr<mrcache_handle_t, decltype(&mrcache_release)>;
using Bytes = std::vector<unsigned char>;

static void check(int code) {
    if (code) throw std::runtime_error(mrcache_last_error());
}

static Cache open_cache(pins_t *pins, const char *options) {
    mrcache_t *cache;
    check(mrcache_open(pins_registrar(pins), options, &cache));
    return Cache(cache, mrcache_close);
}

static Handle acquire(const Cache &cache, const Bytes &bytes) {
    mrcache_handle_t *handle;
    check(mrcache_acquire(cache.get(), bytes.data(), bytes.size(), 0, &handle));
    return Handle(handle, mrcache_release);
}

int main(int argc, char **argv) try {
    Bytes received(256 * 1024);
    mallopt(M_MMAP_THRESHOLD, received.size()); // Each vector's pages go back to the kernel.
    pins_t *pins = pins_open();
    if (!pins) throw std::system_error(errno, std::generic_category(), "io_uring");
    Cache cache = open_cache(pins, argc > 1 ? argv[1] : nullptr);

    for (int round = 0; round < 20; round++) {
        Bytes message(received.size());
        for (int send = 0; send < 10; send++) {
            message.assign(message.size(), round * 10 + send);
            Handle handle = acquire(cache, message);
            int status = pins_transfer(pins, mrcache_key(handle.get()), message.data(),
                                       message.size(), received.data());
            if (status) throw std::system_error(-status, std::generic_category(), "transfer");
            if (received != message) throw std::runtime_error("wrong bytes arrived");
        }
    }

    mrcache_counters_t counters{};
    counters.struct_size = sizeof counters;
    check(mrcache_counters(cache.get(), &counters));
    std::cout << "every byte arrived: hits=" << counters.hits << " misses=" << counters.misses << '\n';
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
