"""A cache of memory registrations for RDMA transports, which notices when memory is freed.

    with mrcache.Cache(register, deregister) as cache:
        with cache.acquire(array) as handle:
            send(handle.key, handle.address, handle.nbytes)

Importing patches nothing and starts no thread: the monitors start with the first cache.
"""

from ._native import Allocator, Buffer, Cache, Handle, Region, Request, __version__
from ._types import Access, Counters, Error

__all__ = [
    "Access",
    "Allocator",
    "Buffer",
    "Cache",
    "Counters",
    "Error",
    "Handle",
    "Region",
    "Request",
    "__version__",
]
