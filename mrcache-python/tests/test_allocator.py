"""The registered allocator."""

import gc
import weakref

import numpy as np
import pytest

import mrcache
from mrcache import Access, Allocator

MIB = 1 << 20


def test_buffers_share_a_registration_that_also_serves_their_arrays(cache, ledger):
    allocator = Allocator(cache, Access.LOCAL_WRITE)
    buffers = [allocator.alloc(1000) for _ in range(20)]
    for value, buffer in enumerate(buffers):
        np.frombuffer(buffer, np.uint8).fill(value)
    (key,) = ledger.live
    assert key.access == Access.LOCAL_WRITE and key.nbytes == allocator.reserved_bytes
    for value, buffer in enumerate(buffers):
        assert (bytes(buffer), len(buffer), buffer.key) == (bytes([value]) * 1000, 1000, key)
        with cache.acquire(np.frombuffer(buffer, np.float32), Access.LOCAL_WRITE) as handle:
            assert (handle.key, handle.address, handle.nbytes) == (key, buffer.address, 1000)


def test_an_array_keeps_its_buffer_and_a_freed_one_is_used_again(cache, ledger):
    allocator = Allocator(cache)
    array = np.frombuffer(allocator.alloc(MIB // 2), np.uint8)
    address = array.ctypes.data
    assert allocator.alloc(MIB // 2).address != address
    allocator.trim()
    assert len(ledger.live) == 1
    del array
    for _ in range(100):
        allocator.alloc(MIB // 2)
    assert ledger.made == 1
    allocator.trim()
    assert (ledger.live, allocator.reserved_bytes) == ([], 0)


def test_what_cannot_be_allocated_says_why(cache):
    allocator = Allocator(cache, max_bytes=2 * MIB)
    with pytest.raises(MemoryError, match="bounded at 2097152"):
        allocator.alloc(3 * MIB)
    with pytest.raises(mrcache.Error, match="length is zero"):
        allocator.alloc(0)
    with pytest.raises(ZeroDivisionError):
        Allocator(mrcache.Cache(lambda _: 1 / 0, id)).alloc(1)
    cache.close()
    with pytest.raises(mrcache.Error, match="the cache is closed"):
        allocator.alloc(1)


def test_a_buffer_outlives_its_allocator_and_its_cache(cache, ledger):
    allocator = Allocator(cache)
    buffer = allocator.alloc(100)
    allocator.close()
    cache.close()
    memoryview(buffer)[:5] = b"alive"
    assert ledger.live == [buffer.key]
    del buffer
    assert not ledger.live


def test_a_cycle_through_a_buffer_is_collected_and_deregistered(ledger):
    class Transport:
        def __init__(self):
            self.ledger = ledger
            cache = mrcache.Cache(ledger.register, lambda key: self.ledger.deregister(key))
            self.buffer = Allocator(cache).alloc(100)

    alive = weakref.ref(Transport())
    gc.collect()
    assert (alive(), ledger.made, ledger.live) == (None, 1, [])
