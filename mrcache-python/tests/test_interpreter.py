"""Importing, threads, the garbage collector, forks and the exit."""

import gc
import inspect
import threading
import time
import weakref

import pytest
from rig import Ledger, pages, python

import mrcache


def test_importing_patches_nothing_and_starts_nothing():
    code = """
        import importlib, sys
        def libc_is_as_in_its_file():
            with open("/proc/self/maps") as maps:
                line = next(it.split() for it in maps if "r-xp" in it and "/libc.so" in it)
            start = int(line[0].split("-")[0], 16)
            found = ctypes.cast(ctypes.CDLL(None).munmap, ctypes.c_void_p).value
            with open(line[5], "rb") as file:
                file.seek(int(line[2], 16) + found - start)
                return file.read(32) == ctypes.string_at(found, 32)
        print(libc_is_as_in_its_file(), len(os.listdir("/proc/self/task")), "numpy" in sys.modules)
        cache = mrcache.Cache(id, id)
        print(libc_is_as_in_its_file())
    """
    assert python(code) == "True 1 False\nFalse"


def test_all_that_is_public_has_a_docstring():
    for name in mrcache.__all__:
        if inspect.isclass(public := getattr(mrcache, name)):
            members = [it for key, it in vars(public).items() if not key.startswith("_")]
            assert all(it.__doc__ for it in [public, *members]), name


def test_threads_that_miss_on_one_buffer_share_one_registration(ledger):
    def register(request):
        time.sleep(0.05)
        return ledger.register(request)

    buffer = pages()
    with mrcache.Cache(register, ledger.deregister) as cache:
        threads = [threading.Thread(target=cache.acquire, args=[buffer]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (ledger.made, cache.counters().hits) == (1, 3)


@pytest.mark.parametrize("monitors", ["auto", "uffd"])
def test_threads_that_free_collect_and_log_inside_the_callables_do_not_deadlock(monitors):
    code = """
        import gc, logging, sys, threading
        sys.setswitchinterval(1e-5)
        gc.set_threshold(5)
        logging.basicConfig(level=logging.DEBUG, filename=os.devnull)
        ledger = Ledger()
        def register(request):
            pages().close()
            return ledger.register(request)
        def deregister(key):
            gc.collect(0)
            ledger.deregister(key)
        cache, shared = mrcache.Cache(register, deregister, max_entries=4), pages()
        def work():
            for turn in range(300):
                cycle = [cache.acquire(pages()), cache.acquire(shared, uncached=turn % 3 == 0)]
                cycle.append(cycle)
                if turn % 50 == 0:
                    cache.flush()
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        cache.close()
        gc.collect()
        print(ledger.made >= 1200, len(ledger.live))
    """
    assert python(code, timeout=50, MRCACHE_MONITORS=monitors) == "True 0"


def test_a_cache_may_be_closed_from_inside_its_own_callable(ledger):
    def register(request):
        cache.close()
        return ledger.register(request)

    cache = mrcache.Cache(register, ledger.deregister)
    with cache.acquire(pages()) as handle:
        assert ledger.live == [handle.key]
    assert not ledger.live


def test_a_cycle_through_the_callables_is_collected_and_deregistered(ledger):
    class Transport(bytearray):
        def __init__(self):
            super().__init__(100)
            self.ledger, self.idle = ledger, pages()
            self.cache = mrcache.Cache(self.register, lambda key: self.ledger.deregister(key))
            self.cache.acquire(self.idle).release()
            self.handle = self.cache.acquire(self)

        def register(self, request):
            return self.ledger.register(request)

    alive = weakref.ref(Transport())
    gc.collect()
    assert (alive(), ledger.made, ledger.live) == (None, 2, [])


def test_a_handle_keeps_its_cache_and_the_callables():
    ledger = Ledger()
    live, handle = ledger.live, mrcache.Cache(ledger.register, ledger.deregister).acquire(pages())
    del ledger
    gc.collect()
    assert live == [handle.key]
    del handle
    assert not live


def test_a_forked_child_starts_empty_and_leaves_its_parents_registrations_alone():
    code = """
        import sys
        wait_until_cached()
        ledger = Ledger()
        cache = mrcache.Cache(ledger.register, ledger.deregister)
        held, idle = cache.acquire(pages()), pages()
        cache.acquire(idle).release()
        parents = list(ledger.live)
        if os.fork() == 0:
            held.release()
            assert cache.acquire(idle).key not in parents
            cache.close()
            assert ledger.live == parents
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), cache.acquire(idle).key in parents)
    """
    assert python(code, PYTHONWARNINGS="ignore") == "7 True"


def test_a_fork_waits_for_a_log_handler_that_has_one_of_our_records():
    code = """
        import logging, threading, time
        buffer_lock, inside = threading.Lock(), threading.Event()
        class Slow(logging.Handler):
            def emit(self, record):
                with buffer_lock:
                    inside.set()
                    time.sleep(0.2)
        cache = mrcache.Cache(id, id)
        logging.basicConfig(level=logging.DEBUG, handlers=[Slow()])
        threading.Thread(target=cache.acquire, args=[pages()]).start()
        inside.wait()
        if not (child := os.fork()):
            os._exit(buffer_lock.locked())
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, PYTHONWARNINGS="ignore") == "0"


def test_no_daemon_thread_writes_our_records_once_the_exit_has_closed_the_handlers():
    code = """
        import logging, threading, time
        class ClosedLast(logging.Handler):
            def close(self):
                time.sleep(0.2)
        class Watchful(logging.Handler):
            def emit(self, record):
                started.set()
                if self._closed:
                    os.write(2, b"a record came after the handler was closed")
        cache, started, last = mrcache.Cache(id, id), threading.Event(), ClosedLast()
        logging.basicConfig(level=logging.DEBUG, handlers=[Watchful()])
        def churn():
            while True:
                cache.acquire(pages())
        threading.Thread(target=churn, daemon=True).start()
        print(started.wait())
    """
    assert python(code) == "True"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_works_beside_threads_that_are_inside_the_callables(method, tmp_path):
    (tmp_path / "worker.py").write_text(
        "import logging, os, time, mrcache, rig\n"
        "logging.basicConfig(level=logging.DEBUG, filename=os.devnull)\n"
        "cache = mrcache.Cache(lambda _: time.sleep(1e-4), lambda _: time.sleep(1e-4))\n"
        "def send(count):\n"
        "    with cache.acquire(rig.pages(count)) as handle:\n"
        "        return handle.nbytes // rig.PAGE\n"
    )
    code = f"""
        import multiprocessing, sys, threading
        sys.path.append({str(tmp_path)!r})
        from worker import send
        def churn():
            while True:
                send(1)
        for _ in range(2):
            threading.Thread(target=churn, daemon=True).start()
        with multiprocessing.get_context({method!r}).Pool(2, maxtasksperchild=1) as pool:
            print(sum(pool.map(send, range(1, 9), chunksize=1)))
    """
    assert python(code, timeout=50, PYTHONWARNINGS="ignore") == "36"


@pytest.mark.parametrize("register", ["id", "spin"])
@pytest.mark.parametrize("deregister", ["id", "spin", "block"])
def test_the_interpreter_exits_while_daemon_threads_are_in_the_cache(register, deregister):
    code = f"""
        import sys, threading, time, weakref
        def spin(_):
            for _ in range(1000):
                time.sleep(0)
        def block(_):
            threading.Event().wait()
        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)  # The other threads ask for the GIL meanwhile.
        def churn(cache):
            started.set()
            while True:
                cache().acquire(pages()).release()
        started = threading.Event()
        sys.lingering, sys.cache = Lingering(), mrcache.Cache({register}, {deregister})
        sys.held = sys.cache.acquire(pages())
        for _ in range(3):
            threading.Thread(target=churn, args=[weakref.ref(sys.cache)], daemon=True).start()
        started.wait()
        time.sleep(0.05)
        sys.exit(3)
    """
    python(code, status=3, timeout=30)


@pytest.mark.parametrize("slow", ["buffer", "key"])
def test_the_interpreter_exits_while_a_release_is_in_a_destructor(slow):
    code = f"""
        import sys, threading, time
        class Slow(bytearray):
            def __del__(self, sleep=time.sleep):
                started.set()
                while True:
                    sleep(0.001)
        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)
        def make(role):
            return (Slow if role == {slow!r} else bytearray)(100)
        def send():
            mrcache.Cache(lambda _: make("key"), id).acquire(make("buffer"), uncached=True)
        started, sys.lingering = threading.Event(), Lingering()
        threading.Thread(target=send, daemon=True).start()
        started.wait()
    """
    python(code, timeout=30)


def test_no_callable_runs_after_the_exit_handlers():
    code = """
        import atexit
        wait_until_cached()
        early = mrcache.Cache(lambda _: "early", print)
        late = mrcache.Cache(lambda _: "late", print)
        atexit.register(early.close)
        buffer = pages()
        early.acquire(buffer), late.acquire(buffer)
        held = late.acquire(pages())
    """
    assert python(code) == "early"
