"""Sends arrays that are freed, resized and allocated anew, through NIXL and through real pins.

NIXL's TCP transport pins nothing, so each registration also pins its pages with io_uring, which
goes on reading them as a NIC would. Arguments: the library of `pins.c`, and who keeps the keys.
"""

import contextlib
import ctypes
import json
import sys
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
from nixl_arrays import Link, register_with
from rig import wait_until_cached

import mrcache

KIB = 1024
pins = ctypes.CDLL(sys.argv[1])
pins.pins_open.restype = c_void_p
ring = c_void_p(pins.pins_open())
assert ring, "io_uring cannot be used here"
live, made = [], []


def register(request):
    slot = c_void_p()
    address, nbytes = c_void_p(request.address), c_size_t(request.nbytes)
    assert pins.pins_register(ring, address, nbytes, byref(slot)) == 0
    live.append(key := (slot, register_with(link.sender, request)))
    made.append(request.address)
    return key


def deregister(key):
    assert pins.pins_deregister(ring, key[0]) == 0
    link.sender.deregister_memory(key[1])
    live[:] = [other for other in live if other is not key]


class Dictionary(dict):
    def acquire(self, array):
        span = SimpleNamespace(address=array.ctypes.data, nbytes=array.nbytes, device=None)
        if (span.address, span.nbytes) not in self:
            self[span.address, span.nbytes] = register(span)
        span.key = self[span.address, span.nbytes]
        return contextlib.nullcontext(span)

    def reclaim(self):
        pass


def send(array):
    array[:] = random.integers(256, size=array.size, dtype=np.uint8)
    with cache.acquire(array) as handle:
        link.write(handle)
        wrong["nixl"] += not np.array_equal(array, inbox[: array.size])
        source, nbytes = c_void_p(handle.address), c_size_t(handle.nbytes)
        assert not pins.pins_transfer(
            ring, handle.key[0], source, nbytes, c_void_p(inbox.ctypes.data)
        )
        wrong["pins"] += not np.array_equal(array, inbox[: array.size])


def renew(index):
    size = arrays[index].size
    arrays[index] = None
    arrays[index] = np.empty(size, np.uint8)


if sys.argv[3] == "first":
    mrcache.Cache(id, id).close()  # Our hooks are then in place before UCX is started.
inbox, random = np.zeros(1024 * KIB, np.uint8), np.random.default_rng(1)
link = Link(inbox.ctypes.data, inbox.nbytes)
wait_until_cached()
cache = mrcache.Cache(register, deregister) if sys.argv[2] == "mrcache" else Dictionary()
wrong = {"nixl": 0, "pins": 0}
arrays, most_live = [np.empty(256 * KIB, np.uint8) for _ in range(3)], 0
for turn in range(24):
    for index in [0, 1, 2] * 3:
        send(arrays[index])
    cache.reclaim()
    most_live = max(most_live, len(live))
    index = turn % 3
    if turn % 4 == 3:
        arrays[index].resize(arrays[index].size + 64 * KIB, refcheck=False)
    else:
        # The first may move to a gap that a resize or the loader has left. The second then gets
        # the same address, because that is again the highest gap that fits.
        renew(index)
        send(arrays[index])
        renew(index)
reused = len(made) - len(set(made))
print(json.dumps({"wrong": wrong, "made": len(made), "most_live": most_live, "reused": reused}))
