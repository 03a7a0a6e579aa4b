"""What is easier said in Python. The native module uses all of it."""

import enum
import sys
from dataclasses import dataclass
from typing import Any

from . import _log

log, log_level = _log.log, _log.logger.getEffectiveLevel


class Access(enum.IntFlag):
    """What a registration allows. Combine rights with `|`. Every one allows `LOCAL_READ`."""

    __module__ = "mrcache"

    LOCAL_READ = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8


class Error(Exception):
    """A failure of the cache. An exception of `register` or `deregister` is never wrapped in one.

    `kind` names the cause, such as "BadOption" or "LockLimit". `errno` is the system's, if any.
    """

    __module__ = "mrcache"

    def __init__(self, message: str, kind: str, errno: int | None = None) -> None:
        super().__init__(message, kind, errno)
        self.kind = kind
        self.errno = errno

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Counters:
    """What a cache has done."""

    hits: int
    """Requests served by a registration that was already there."""
    misses: int
    """Requests that went to the registrar, the uncached and the failed ones included."""
    merges: int
    """Misses that were widened to take in other entries."""
    evictions: int
    """Entries retired to make room."""
    invalidations: int
    """Entries retired because their pages changed, or by `invalidate`."""
    failed_deregistrations: int
    """Deregistrations that failed."""
    registrations: int
    """The registrations that exist now, the retired and the uncached ones included."""
    pinned_bytes: int
    """The sum of their lengths."""
    peak_pinned_bytes: int
    """The most that `pinned_bytes` has been."""
    registering: float
    """The seconds that threads have spent in `register`."""
    uncached: dict[str, int]
    """Requests served uncached, by reason."""


def export_tensor(tensor: Any) -> object:
    """A DLPack capsule of the tensor's own memory, made without waiting for any stream."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        # Its `__dlpack__` refuses parameters, and tensors that are not on the current device.
        return torch.utils.dlpack.to_dlpack(tensor)
    cuda, rocm, managed = 2, 10, 13
    stream = -1 if tensor.__dlpack_device__()[0] in (cuda, rocm, managed) else None
    try:
        return tensor.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # It predates version 1.0.
        return tensor.__dlpack__(stream=stream)
