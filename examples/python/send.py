"""Moves NumPy arrays through cached pins. The library is loaded while other threads are at work.

The registrar stays in C, as the cache calls it from a thread of its own:

    cc -shared -fPIC -DPINS_API= $(pkg-config --cflags mrcache) -x c ../c/pins.h -o libpins.so
    LD_LIBRARY_PATH=.:PREFIX/lib python3 send.py
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

import numpy as np

SIZE = 256 * 1024
M_MMAP_THRESHOLD = -3
COUNTERS = [
    "hits",
    "misses",
    "merges",
    "evictions",
    "invalidations",
    "failed_deregistrations",
    "registrations",
    "pinned_bytes",
    "uncached_requested",
    "uncached_no_monitor",
    "uncached_unwatchable",
    "uncached_over_limit",
    "uncached_raced",
]


class Counters(ctypes.Structure):
    _fields_ = [("struct_size", c_size_t)] + [(name, c_uint64) for name in COUNTERS]


class Cache:
    def __init__(self, registrar: c_void_p, options: str) -> None:
        self.lib = ctypes.CDLL("libmrcache.so.0")
        self.lib.mrcache_last_error.restype = c_char_p
        self.lib.mrcache_key.restype = c_void_p
        self.raw = c_void_p()
        self.check(self.lib.mrcache_open(registrar, options.encode(), byref(self.raw)))

    def check(self, code: int) -> None:
        if code:
            sys.exit(f"error: {self.lib.mrcache_last_error().decode()}")

    @contextmanager
    def key(self, array: np.ndarray) -> Iterator[c_void_p]:
        handle = c_void_p()
        self.check(self.lib.mrcache_acquire(self.raw, *span(array), 0, byref(handle)))
        try:
            yield c_void_p(self.lib.mrcache_key(handle))
        finally:
            self.lib.mrcache_release(handle)

    def counters(self) -> Counters:
        counters = Counters(ctypes.sizeof(Counters))
        self.check(self.lib.mrcache_counters(self.raw, byref(counters)))
        return counters


def span(array: np.ndarray) -> tuple[c_void_p, c_size_t]:
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)


def compute(started: threading.Barrier, done: threading.Event) -> None:
    started.wait()
    while not done.is_set():
        np.ones(SIZE).sum()


def send_all(options: str) -> None:
    pins = ctypes.CDLL("libpins.so", use_errno=True)
    pins.pins_open.restype = pins.pins_registrar.restype = c_void_p
    ring = c_void_p(pins.pins_open())
    if not ring:
        sys.exit(f"io_uring cannot be used here: {os.strerror(ctypes.get_errno())}")
    cache = Cache(c_void_p(pins.pins_registrar(ring)), options)

    received = np.empty(SIZE, np.uint8)
    for first in range(0, 200, 10):
        message = np.empty_like(received)  # Python frees the last one, and the cache notices.
        for value in range(first, first + 10):
            message.fill(value)
            with cache.key(message) as key:
                status = pins.pins_transfer(ring, key, *span(message), span(received)[0])
            if status:
                sys.exit(f"error: {os.strerror(-status)}")
            if not np.array_equal(message, received):
                sys.exit("error: wrong bytes arrived")
    counters = cache.counters()
    print(f"every byte arrived: hits={counters.hits} misses={counters.misses}")


def main() -> None:
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, SIZE)  # Each array's pages go back to the kernel.
    started, done = threading.Barrier(3), threading.Event()
    for _ in range(2):
        threading.Thread(target=compute, args=(started, done)).start()
    started.wait()
    try:
        send_all(",".join(sys.argv[1:]))
    finally:
        done.set()


if __name__ == "__main__":
    main()
