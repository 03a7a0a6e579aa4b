"""Hits, misses, settings and counters."""

import dataclasses
import logging
import mmap
import pickle

import pytest
from rig import PAGE, address_of, pages, python

import mrcache
from mrcache import Access


def test_a_second_request_shares_the_first_ones_key(cache, ledger):
    buffer = pages()
    start = address_of(buffer)
    with cache.acquire(buffer) as first, cache.acquire(memoryview(buffer)[100:300]) as second:
        assert first.key is second.key is ledger.live[0]
        assert (second.address, second.nbytes) == (start + 100, 200)
        assert second.registered == (start, 4 * PAGE)
        assert (second.access, second.device, second.uncached) == (Access.LOCAL_READ, None, None)
    request = ledger.live[0]
    assert (request.address, request.nbytes) == (start, 4 * PAGE)
    assert (request.kind, request.device) == ("host", None)
    with cache.acquire_address(start + 1, 1) as third:
        assert third.key is request
    assert ledger.made == 1


def test_old_pages_are_deregistered_before_new_ones_at_their_address_are_registered(ledger):
    def register(request):
        assert all(other.address != request.address for other in ledger.live)
        return ledger.register(request)

    # That is more retired entries than a miss would see to of its own accord.
    buffers = [pages(1) for _ in range(200)]
    with mrcache.Cache(register, ledger.deregister) as cache:
        for order in (buffers, buffers, buffers[::-1]):
            for buffer in order:
                cache.acquire(buffer).release()
            for buffer in buffers:
                buffer.madvise(mmap.MADV_DONTNEED)
    assert ledger.made == 600


def test_a_held_registration_outlasts_its_pages_and_its_cache(cache, ledger):
    buffer = pages()
    with cache.acquire(buffer) as handle:
        buffer.madvise(mmap.MADV_DONTNEED)
        cache.close()
        assert ledger.live == [handle.key]
    assert not ledger.live


def test_reclaim_flush_and_invalidate(cache, ledger):
    kept, freed = pages(), pages()
    cache.acquire(kept).release()
    cache.acquire(freed).release()
    freed.close()
    cache.reclaim()
    assert [key.address for key in ledger.live] == [address_of(kept)]
    cache.invalidate(address_of(kept), 1)
    cache.acquire(kept).release()
    assert (ledger.made, len(ledger.live)) == (3, 1)
    cache.flush()
    assert not ledger.live


def test_rights_reach_the_registrar_and_keep_entries_apart(cache):
    buffer, rights = pages(), Access.LOCAL_WRITE | Access.REMOTE_READ
    with cache.acquire(buffer) as plain, cache.acquire(buffer, access=rights) as open_to_peers:
        assert open_to_peers.key is not plain.key
        assert open_to_peers.key.access is open_to_peers.access is rights
    with pytest.raises(ValueError, match="64 is no combination"):
        cache.acquire(buffer, 64)


def test_an_uncached_registration_is_exact_and_ends_with_its_handle(cache, ledger):
    with cache.acquire(memoryview(pages())[10:30], uncached=True) as handle:
        assert handle.registered == (handle.address, 20)
        assert "asked" in handle.uncached
    assert not ledger.live


def test_each_counter_has_its_own_figure(ledger):
    with mrcache.Cache(ledger.register, ledger.deregister, max_entries=4) as cache:
        buffers = [pages(2) for _ in range(7)]
        for buffer in buffers:
            cache.acquire(buffer).release()
        with cache.acquire(buffers[-1]):
            for _ in range(10):
                cache.acquire(buffers[-1]).release()
        buffers[-1].close()
        cache.reclaim()
        for _ in range(2):
            cache.acquire(pages(100), uncached=True).release()
        counters = dataclasses.asdict(cache.counters())
    assert 0 < counters.pop("registering") < 10
    assert {why: n for why, n in counters.pop("uncached").items() if n} == {"requested": 2}
    assert counters == {
        "hits": 11,
        "misses": 9,
        "merges": 0,
        "evictions": 3,
        "invalidations": 1,
        "failed_deregistrations": 0,
        "registrations": 3,
        "pinned_bytes": 6 * PAGE,
        "peak_pinned_bytes": 106 * PAGE,
    }


@pytest.mark.parametrize(
    ("key", "typed", "shown"),
    [
        ("max_bytes", " 4 gb ", "4GiB"),
        ("max_bytes", 4 << 30, "4GiB"),
        ("max_bytes", 2.0**32, "4GiB"),
        ("max_bytes", float("inf"), "inf"),
        ("max_entries", None, "16384"),
        ("strict", False, "off"),
        ("background", False, "off"),
    ],
)
def test_settings_are_taken_as_people_type_them(key, typed, shown):
    with mrcache.Cache(id, id, **{key: typed}) as cache:
        assert cache.settings()[key] == shown
        with mrcache.Cache(id, id, **cache.settings()) as again:
            assert again.settings() == cache.settings()


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"max_byte": 1}, "is `max_bytes` meant"),
        ({"max_bytes": -1}, "bad value `-1`"),
        ({"background": True}, r"call `reclaim\(\)`"),
        ({"fork": "unpin"}, "register_at_fork"),
        ({"alignment": 3}, "power of two"),
    ],
)
def test_a_bad_setting_is_named(settings, text):
    with pytest.raises(mrcache.Error, match=text) as raised:
        mrcache.Cache(id, id, **settings)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.kind, str(copy)) == ("BadOption", str(raised.value))


def test_keywords_override_the_environment_and_that_cannot_start_a_thread():
    code = """
        settings = mrcache.Cache(id, id, max_entries=5).settings()
        print(settings["max_entries"], settings["max_bytes"], settings["background"])
    """
    variables = {"MRCACHE_MAX_ENTRIES": "9", "MRCACHE_MAX_BYTES": "1G", "MRCACHE_BACKGROUND": "on"}
    assert python(code, **variables) == "5 1GiB off"


def test_what_the_device_needs_is_declared():
    with mrcache.Cache(id, id, alignment=4 * PAGE, largest_registration=8 * PAGE) as cache:
        buffer = pages(16)
        with cache.acquire(memoryview(buffer)[8 * PAGE :][:1]) as handle:
            assert (handle.registered[0] % (4 * PAGE), handle.registered[1]) == (0, 4 * PAGE)
        with pytest.raises(mrcache.Error) as raised:
            cache.acquire(buffer)
        assert raised.value.kind == "TooLarge"


def test_a_key_starts_and_ends_with_the_buffer_if_that_is_declared(ledger):
    with mrcache.Cache(ledger.register, ledger.deregister, exact_ranges=True) as cache:
        part = memoryview(pages())[100:300]
        for _ in range(2):
            with cache.acquire(part, Access.REMOTE_WRITE) as handle:
                assert handle.registered == (handle.address, 200)
    assert ledger.made == 1


def test_a_pool_serves_its_slices_whatever_the_monitors_and_the_limits(ledger):
    buffer = pages(16)
    with mrcache.Cache(ledger.register, ledger.deregister, monitors="none", max_bytes=0) as cache:
        with cache.register(buffer, Access.LOCAL_WRITE) as pool:
            for start in range(0, len(buffer), 1000):
                with cache.acquire(memoryview(buffer)[start:][:100], Access.LOCAL_WRITE) as handle:
                    assert handle.key is pool.key
            with pytest.raises(BufferError):
                buffer.close()
            last = cache.acquire(buffer, Access.LOCAL_WRITE)
        assert (ledger.made, ledger.live) == (1, [last.key])
        last.release()
        assert not ledger.live
        cache.register(buffer).release()
        assert (ledger.made, ledger.live) == (2, [])


def test_a_pool_raises_what_its_callables_do():
    with pytest.raises(ZeroDivisionError):
        mrcache.Cache(lambda _: 1 / 0, id).register(pages())
    pool = mrcache.Cache(id, lambda _: 1 / 0).register(pages())
    with pytest.raises(ZeroDivisionError):
        pool.release()


def test_without_monitors_nothing_is_cached(cache):
    assert "memhooks" in cache.monitors()
    with mrcache.Cache(id, id, monitors="none") as blind, blind.acquire(pages()) as handle:
        assert handle.uncached and not blind.monitors()


def test_what_is_closed_or_released_says_so(cache):
    handle = cache.acquire(pages())
    for _ in range(2):
        handle.release()
        cache.close()
    with pytest.raises(ValueError, match="released"):
        _ = handle.key
    with pytest.raises(mrcache.Error, match="the cache is closed"):
        cache.acquire(pages())


def test_bad_arguments_of_a_cache_are_named():
    with pytest.raises(TypeError, match="`deregister` must be callable, not NoneType"):
        mrcache.Cache(id, None)
    with pytest.raises(mrcache.Error, match="protection domain is null"):
        mrcache.Cache.verbs(0)


def test_events_go_to_the_logger_at_its_level(cache, caplog):
    cache.acquire(pages()).release()
    assert not caplog.records
    caplog.set_level(logging.DEBUG, "mrcache")
    with cache.acquire(pages()) as handle:
        (miss,) = (record for record in caplog.records if record.message.startswith("miss"))
        assert (miss.name, miss.levelno) == ("mrcache", logging.DEBUG)
        assert f"{handle.address:#x}" in miss.message
