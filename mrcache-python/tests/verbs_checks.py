"""A cache on a real protection domain. It is a plain script, as pytest is slow to start in a guest."""

import ctypes
import mmap
import os
import signal
import sys
import threading
import time
from ctypes import POINTER, c_size_t, c_uint32, c_void_p

from rig import PAGE, pages, wait_until_cached

import mrcache
from mrcache import Access


class Mr(ctypes.Structure):
    _fields_ = (
        *[(name, c_void_p) for name in ("context", "pd", "addr")],
        ("length", c_size_t),
        *[(name, c_uint32) for name in ("handle", "lkey", "rkey")],
    )


def lets_other_threads_run(work):
    """With so long a switch interval, the other thread runs only where the GIL is given up."""
    before = ticks
    work()
    return ticks > before


def tick():
    global ticks
    while True:
        time.sleep(0.001)
        ticks += 1


signal.alarm(150)
verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = POINTER(c_void_p)
verbs.ibv_open_device.restype = verbs.ibv_alloc_pd.restype = c_void_p
context = verbs.ibv_open_device(c_void_p(verbs.ibv_get_device_list(None)[0]))
pd = verbs.ibv_alloc_pd(c_void_p(context))
wait_until_cached()
cache, buffer = mrcache.Cache.verbs(pd), pages()
assert (cache.settings()["background"], cache.settings()["rights"]) == ("on", "any")

with cache.acquire(buffer, Access.REMOTE_READ) as handle:
    key, mr = handle.key, Mr.from_address(handle.key.mr)
    assert (mr.pd, mr.addr, mr.length) == (pd, handle.address, 4 * PAGE)
    assert (mr.lkey, mr.rkey) == (key.lkey, key.rkey)
assert cache.acquire(buffer).key.lkey == key.lkey
buffer.madvise(mmap.MADV_DONTNEED)
while cache.counters().registrations:  # The background thread sees to it.
    time.sleep(0.01)
assert cache.acquire(buffer).key.lkey != key.lkey

if os.fork() == 0:
    try:
        cache.acquire(buffer)
    except mrcache.Error as error:
        sys.exit(7 if error.kind == "Forked" else 1)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

ticks, large, held = 0, pages(4096), []
sys.setswitchinterval(1000)
threading.Thread(target=tick, daemon=True).start()
has_registered = has_deregistered = False
while not (has_registered and has_deregistered):  # The other thread is not always ready in time.
    has_registered |= lets_other_threads_run(
        lambda: held.append(cache.acquire(large, 1, uncached=True))
    )
    has_deregistered |= lets_other_threads_run(held.clear)

with cache.acquire(buffer):
    assert not lets_other_threads_run(lambda: [cache.acquire(buffer) for _ in range(1000)])
    cache.close()
    assert verbs.ibv_dealloc_pd(c_void_p(pd)) != 0
assert verbs.ibv_dealloc_pd(c_void_p(pd)) == 0
print("verbs: ok")
