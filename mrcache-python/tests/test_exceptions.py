"""What the callables raise."""

import errno
import sys
import traceback

import pytest
from rig import PAGE, pages

import mrcache


class Refused(Exception):
    pass


def raising(exception):
    def call(_):
        calls.append(exception)
        raise exception

    calls = call.calls = []
    return call


@pytest.fixture
def unraisable(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: seen.append(event.exc_value))
    return seen


@pytest.mark.parametrize("exception", [Refused(), OSError("no number"), OSError(errno.EFAULT, "")])
def test_an_exception_of_register_reaches_the_caller_as_itself(exception):
    buffer = bytearray(100)
    with mrcache.Cache(raising(exception), id) as cache:
        with pytest.raises(type(exception)) as raised:
            cache.acquire(buffer)
        assert raised.value is exception
        assert traceback.extract_tb(exception.__traceback__)[-1].name == "call"
        assert cache.counters().registrations == 0
    buffer.clear()  # Nothing holds it.


def test_the_cause_that_the_cache_has_found_is_added_as_a_note():
    cache = mrcache.Cache(raising(OSError(errno.ENOSPC, "full")), id)
    with pytest.raises(OSError, match="no idle entry is left to evict"):
        cache.acquire(pages())


def test_an_interrupt_is_not_retried():
    register = raising(KeyboardInterrupt())
    with mrcache.Cache(register, id) as cache, pytest.raises(KeyboardInterrupt):
        cache.acquire(bytearray(100))
    assert len(register.calls) == 1


@pytest.mark.parametrize("exception", [MemoryError(), OSError(errno.ENOSPC, "full")])
def test_a_registrar_that_is_full_gets_room_and_another_try(ledger, exception):
    def register(request):
        if len(ledger.live) == 2:
            raise exception
        return ledger.register(request)

    buffers = [pages() for _ in range(5)]
    with mrcache.Cache(register, ledger.deregister) as cache:
        for buffer in buffers:
            cache.acquire(buffer).release()
    assert ledger.made == 5


def test_a_refusal_of_whole_pages_is_not_raised_if_the_bytes_are_taken():
    def register(request):
        if request.nbytes >= PAGE:
            raise Refused

    with mrcache.Cache(register, id) as cache, cache.acquire(bytearray(100)) as handle:
        assert (handle.key, handle.registered[1]) == (None, 100)


@pytest.mark.parametrize("call", ["reclaim", "flush", "close"])
def test_the_first_exception_of_deregister_is_raised_and_none_is_lost(call, unraisable):
    exception = Refused()
    cache, buffers = mrcache.Cache(id, raising(exception)), [pages() for _ in range(3)]
    for buffer in buffers:
        cache.acquire(buffer).release()
    buffers.clear()
    del buffer
    with pytest.raises(Refused) as raised:
        getattr(cache, call)()
    assert raised.value is exception and unraisable == [exception] * 2


def test_a_release_raises_what_deregister_does_unless_it_is_a_destructors(unraisable):
    with mrcache.Cache(id, raising(Refused())) as cache:
        with pytest.raises(Refused), cache.acquire(pages(), uncached=True):
            pass
        assert not unraisable
        cache.acquire(pages(), uncached=True)
        assert [type(it) for it in unraisable] == [Refused]


def test_a_miss_does_not_fail_for_another_buffers_deregistration(unraisable):
    cache = mrcache.Cache(id, raising(Refused()))
    cache.acquire(pages()).release()
    with cache.acquire(pages()):
        assert [type(it) for it in unraisable] == [Refused]
    del cache
    assert len(unraisable) == 2


def test_an_interrupt_in_deregister_ends_the_miss(ledger):
    def deregister(key):
        ledger.deregister(key)
        if ledger.made == 1:
            raise KeyboardInterrupt

    with mrcache.Cache(ledger.register, deregister) as cache:
        cache.acquire(pages()).release()
        with pytest.raises(KeyboardInterrupt):
            cache.acquire(pages())
    assert not ledger.live


def test_a_handle_that_is_dropped_while_an_exception_unwinds_leaves_that_alone(cache, ledger):
    with pytest.raises(ZeroDivisionError):
        _ = [cache.acquire(pages(), uncached=True), 1 / 0]
    assert (ledger.made, ledger.live) == (1, [])


def test_a_callable_may_call_a_cache_and_catch_what_that_raises():
    def register(_):
        with pytest.raises(Refused):
            inner.acquire(pages())
        return outer.counters().misses

    with mrcache.Cache(raising(Refused()), id) as inner, mrcache.Cache(register, id) as outer:
        assert outer.acquire(pages()).key == 1
