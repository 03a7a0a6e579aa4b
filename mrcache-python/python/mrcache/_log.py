"""Gives the library's records to the logger `mrcache`, but never across a fork or the exit.

A handler that writes to a file holds the lock of the file's buffer with the GIL let go. A forked
child would inherit that lock for good, and an exiting interpreter aborts if a daemon thread has
it. So both wait for the threads that are inside a handler on our account, and other threads'
records stay queued meanwhile. The GIL makes each step on the lists below atomic.
"""

import atexit
import logging
import os
import time
from collections import deque
from threading import get_ident

LONGEST_WAIT = 2.0
"""In seconds. A handler may be waiting for a lock that the forking thread holds."""

logger = logging.getLogger("mrcache")
logger.addHandler(logging.NullHandler())

_queue: deque[tuple[int, str]] = deque(maxlen=4096)
_writers: list[int] = []
"""The threads that may be inside a handler."""
_pausers: list[int] = []
"""The threads that are forking or exiting."""


def log(level: int, message: str) -> None:
    _queue.append((level, message))
    _write_queued()


def _has_no_other(threads: list[int]) -> bool:
    return set(threads) <= {get_ident()}


def _write_queued() -> None:
    _writers.append(get_ident())
    try:
        while _has_no_other(_pausers):
            try:
                record = _queue.popleft()
            except IndexError:
                return
            logger.log(*record)
    finally:
        _writers.remove(get_ident())


def _pause() -> None:
    _pausers.append(get_ident())
    deadline = time.monotonic() + LONGEST_WAIT
    while not _has_no_other(_writers) and time.monotonic() < deadline:
        time.sleep(1e-4)


def _resume_in_parent() -> None:
    _pausers.remove(get_ident())
    _write_queued()


def _resume_in_child() -> None:
    _queue.clear()
    _pausers.clear()
    _writers[:] = [thread for thread in _writers if thread == get_ident()]


os.register_at_fork(
    before=_pause, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
)
atexit.register(_pause)
