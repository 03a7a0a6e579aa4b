"""The objects that can be acquired, and those that cannot."""

import array
import ctypes
import gc
import mmap
import os
import resource
import weakref
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import pytest
from rig import pages, python

import mrcache
from mrcache import Access


class Tensor:
    """An object that has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


GRID = np.ones((6, 50), np.float32)
WAYS = [lambda array: array, Tensor, OldTensor]


@pytest.mark.parametrize(
    "buffer",
    [
        b"bytes" * 100,
        bytearray(300),
        array.array("d", range(9)),
        (ctypes.c_int * 7)(),
        pages(),
        np.zeros(5, "datetime64[s]"),
        np.zeros(5, "i2,f8"),
        GRID.T,
    ],
    ids=lambda buffer: type(buffer).__name__,
)
def test_a_buffer_is_acquired_in_place(cache, buffer):
    view = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    with cache.acquire(buffer) as handle:
        assert (handle.address, handle.nbytes) == (view.ctypes.data, view.nbytes)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("view", [GRID, GRID[2:4], GRID[3, 7:9], GRID[None, ::6], np.array(1j)])
def test_a_contiguous_view_is_acquired_in_place(cache, way, view):
    with cache.acquire(way(view), Access.LOCAL_WRITE) as handle:
        assert (handle.address, handle.nbytes) == (view.ctypes.data, view.nbytes)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("view", [GRID[::2], GRID[:, :10], GRID[0, ::-1], GRID[:, 0]])
def test_a_view_with_gaps_is_refused(cache, ledger, way, view):
    with pytest.raises(ValueError, match=r"not contiguous.*ascontiguousarray"):
        cache.acquire(way(view))
    assert not ledger.made


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("access", [Access.LOCAL_WRITE, Access.REMOTE_WRITE, Access.REMOTE_ATOMIC])
def test_what_is_read_only_gets_no_right_to_write(cache, way, access):
    constant = way(np.frombuffer(b"constant", np.uint8))
    cache.acquire(constant, Access.REMOTE_READ).release()
    with pytest.raises(ValueError, match=f"read-only.*{access.name}"):
        cache.acquire(constant, access)


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_array_is_refused(cache, way):
    with pytest.raises(mrcache.Error, match="needs no registration") as raised:
        cache.acquire(way(GRID[:0, ::2]))
    assert raised.value.kind == "ZeroLength"


@pytest.mark.parametrize("thing", [[1, 2], "text", 4096, None])
def test_what_has_no_bytes_is_refused(cache, thing):
    with pytest.raises(TypeError, match=f"not {type(thing).__name__};"):
        cache.acquire(thing)


def test_an_exporters_refusal_is_passed_on(cache):
    closed = pages()
    closed.close()
    with pytest.raises(ValueError, match="mmap closed"):
        cache.acquire(closed)


@pytest.mark.parametrize("way", WAYS)
def test_a_handle_keeps_its_object_alive_and_the_cache_does_not(cache, way):
    array = np.ones(1000)
    alive, handle = weakref.ref(array), cache.acquire(way(array))
    del array
    gc.collect()
    assert alive() is not None
    handle.release()
    assert alive() is None


def test_a_held_buffer_cannot_be_resized_or_closed(cache):
    growing, mapped = bytearray(100), pages()
    with cache.acquire(growing), cache.acquire(mapped):
        with pytest.raises(BufferError):
            growing.extend(bytes(1 << 20))
        with pytest.raises(BufferError):
            mapped.close()
    growing.extend(bytes(1 << 20))
    mapped.close()


def test_shared_memory_is_cached_until_its_pages_go(cache, ledger):
    shared = SharedMemory(create=True, size=1 << 16)
    try:
        shared.buf[:] = bytes(1 << 16)
        for _ in range(3):
            cache.acquire(shared.buf).release()
        assert ledger.made == 1
        with open(f"/dev/shm/{shared.name}", "r+b") as file, mmap.mmap(file.fileno(), 0) as other:
            other.madvise(mmap.MADV_REMOVE)
        cache.acquire(shared.buf).release()
        assert ledger.made == 2
    finally:
        shared.close()
        shared.unlink()


@pytest.fixture
def standin():
    return os.environ.get("TESTKIT_CUDA_STANDIN") or pytest.skip("no stand-in for CUDA is given")


@pytest.mark.parametrize("pins_pages", [False, True])
def test_only_a_registrar_that_pins_has_its_first_large_buffer_backed(pins_pages):
    # With no thread, the cache has something to gain only where huge pages come on request.
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    gains = setting.exists() and "[madvise]" in setting.read_text()
    length, limit = 64 << 20, resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    may_pin = os.geteuid() == 0 or not 0 <= limit < length
    buffer = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    states = (ctypes.c_ubyte * (length // mmap.PAGESIZE))()
    with mrcache.Cache(id, id, pins_pages=pins_pages) as cache, cache.acquire(buffer) as handle:
        start = ctypes.c_void_p(handle.address)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(length), states) == 0
    assert any(state & 1 for state in states) == (pins_pages and gains and may_pin)


def test_managed_memory_reaches_only_a_registrar_that_takes_it(standin):
    code = """
        from standin_cuda import DeviceArray
        array = DeviceArray(1 << 20, device=0, is_managed=True)
        print(mrcache.Cache(lambda it: it.kind, id, managed_memory=True).acquire(array).key)
        try:
            mrcache.Cache(id, id).acquire(array)
        except mrcache.Error as error:
            print(error.kind)
        del array
    """
    assert python(code, LD_LIBRARY_PATH=standin) == "managed\nManagedMemory"


def test_device_memory_is_registered_anew_when_its_address_is_reused(standin):
    code = """
        from standin_cuda import DeviceArray
        ledger = Ledger()
        cache = mrcache.Cache(ledger.register, ledger.deregister)
        addresses = set()
        for _ in range(3):
            array = DeviceArray(1 << 20, device=1)
            addresses.add(array.address)
            for _ in range(5):
                with cache.acquire(array) as handle:
                    assert (handle.address, handle.nbytes) == (array.address, 1 << 20)
                    assert (handle.key.kind, handle.key.device, handle.device) == ("cuda", 1, 1)
            assert len(ledger.live) == 1
            del array
        cache.reclaim()
        print(len(addresses), ledger.made, len(ledger.live))
    """
    assert python(code, LD_LIBRARY_PATH=standin) == "1 3 0"
