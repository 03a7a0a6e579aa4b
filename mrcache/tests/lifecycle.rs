//! Misses that overlap in time, registrars that call back, closing, exiting and forking.

mod recorder;

use mrcache::{Access, ErrorKind, RegistrarError, UncachedReason};
use recorder::{key, open, page, pages, take};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::{fs, thread};
use testkit::{Pages, eventually, in_fork, isolated, page_size};

/// A registrar hook that stops at the barrier twice when it is given page 0.
fn stall(
    barrier: &Arc<Barrier>,
) -> impl Fn(&mrcache::Request) -> Result<(), RegistrarError> + use<> {
    let (barrier, first) = (barrier.clone(), AtomicBool::new(true));
    move |request| {
        if request.range().start() == page(0) && first.swap(false, SeqCst) {
            barrier.wait();
            barrier.wait();
        }
        Ok(())
    }
}

#[test]
fn a_slow_registration_delays_nobody() {
    isolated(|| {
        let (cache, probe) = open("");
        let barrier = Arc::new(Barrier::new(2));
        probe.on_register(stall(&barrier));
        thread::scope(|scope| {
            let slow = scope.spawn(|| key(&cache, pages(0, 1)));
            barrier.wait();
            assert_eq!(key(&cache, pages(1, 1)), key(&cache, pages(1, 1)));
            assert_eq!(
                take(&cache, pages(0, 1)).uncached().unwrap().reason(),
                UncachedReason::Raced
            );
            barrier.wait();
            assert_eq!(slow.join().unwrap(), key(&cache, pages(0, 1)));
        });
    });
}

#[test]
fn flush_waits_for_a_deregistration_that_the_background_thread_began() {
    isolated(|| {
        let (cache, probe) = open("");
        let barrier = Arc::new(Barrier::new(2));
        probe.on_deregister(stall(&barrier));
        key(&cache, pages(0, 1));
        cache.invalidate(pages(0, 1));
        barrier.wait();
        key(&cache, pages(1, 1));
        thread::scope(|scope| {
            let flush = scope.spawn(|| cache.flush().map(|()| probe.live()));
            eventually("the flush has done its own part", || !probe.is_live(2));
            barrier.wait();
            assert_eq!(flush.join().unwrap().unwrap(), 0);
        });
    });
}

#[test]
fn a_registrar_may_call_the_cache_and_even_close_it() {
    isolated(|| {
        let (cache, probe) = open("");
        let cache = Arc::new(cache);
        let weak = Arc::downgrade(&cache);
        let call_back = move |request: &mrcache::Request| {
            if let Some(cache) = weak.upgrade().filter(|_| request.range().start() == page(0)) {
                key(&cache, pages(5, 1));
                cache.reclaim().unwrap();
            }
            Ok(())
        };
        probe.on_register(call_back.clone());
        probe.on_deregister(call_back);
        key(&cache, pages(0, 1));
        cache.flush().unwrap();
        assert_eq!(probe.get().live.keys().collect::<Vec<_>>(), [&3]);

        key(&cache, pages(1, 1));
        let last = Arc::new(Mutex::new(Some(cache)));
        let theirs = last.clone();
        probe.on_deregister(move |_| {
            let cache = theirs.lock().unwrap().take();
            drop(cache);
            Ok(())
        });
        mrcache::monitor::manual::report(pages(1, 1));
        eventually("the background thread closes the cache", || probe.get().dropped);
        assert_eq!(probe.live(), 0);
    });
}

#[test]
fn without_a_background_thread_only_the_callers_thread_deregisters() {
    isolated(|| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        let (cache, probe) = open("background=off");
        key(&cache, pages(0, 1));
        cache.invalidate(pages(0, 1));
        assert_eq!((threads(), probe.live()), (before, 1));
        cache.reclaim().unwrap();
        assert_eq!(probe.live(), 0);

        key(&cache, pages(0, 1));
        cache.invalidate(pages(0, 1));
        drop(cache.acquire_with(
            page(5),
            1,
            Access::LOCAL_READ,
            mrcache::AcquireOptions::new().uncached(),
        ));
        assert_eq!(probe.live(), 0, "any miss reclaims");
    });
}

#[test]
fn the_background_thread_blocks_signals_and_sleeps_when_idle() {
    isolated(|| {
        let (cache, probe) = open("");
        key(&cache, pages(0, 1));
        cache.invalidate(pages(0, 1));
        eventually("it is unpinned", || probe.live() == 0);
        let field = |name: &str| {
            let tasks = fs::read_dir("/proc/self/task").unwrap();
            let mut all =
                tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
            let status = all.find(|status| status.contains("mrcache-reclaim")).unwrap();
            status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
        };
        let blocked = u64::from_str_radix(&field("SigBlk:"), 16).unwrap();
        assert!(
            [libc::SIGINT, libc::SIGALRM, libc::SIGUSR1]
                .iter()
                .all(|signal| blocked >> (signal - 1) & 1 == 1)
        );
        eventually("it stops waking", || {
            let before = field("voluntary_ctxt_switches:");
            thread::sleep(std::time::Duration::from_millis(300));
            field("voluntary_ctxt_switches:") == before
        });
    });
}

#[test]
fn the_background_thread_leaves_the_registrar_alone_during_exit() {
    isolated(|| {
        static TORN_DOWN: AtomicBool = AtomicBool::new(false);
        extern "C" fn tear_down() {
            TORN_DOWN.store(true, SeqCst);
            mrcache::monitor::manual::report(pages(0, 1));
            thread::sleep(std::time::Duration::from_millis(200));
        }
        drop(open("")); // The next cache takes over this one's memory.
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(tear_down) };
        let (cache, probe) = open("");
        probe
            .on_deregister(|_| if TORN_DOWN.load(SeqCst) { std::process::abort() } else { Ok(()) });
        key(&cache, pages(0, 1));
        std::mem::forget(cache);
    });
}

#[test]
fn opening_and_closing_caches_maps_no_more_memory() {
    isolated(|| {
        let size = || {
            fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().to_owned()
        };
        let cycle = |round: usize| {
            let (cache, probe) = open("background=off");
            // Always new addresses, so that the table needs new nodes.
            (0..20).for_each(|index| _ = key(&cache, pages((round * 20 + index) << 10, 1)));
            assert_eq!(cache.counters().misses, 20);
            drop(cache);
            assert!(probe.live() == 0 && probe.get().dropped);
        };
        (0..10).for_each(cycle);
        let before = size();
        (10..500).for_each(cycle);
        assert_eq!(size(), before);
    });
}

#[test]
fn a_forked_child_starts_empty_and_deregisters_nothing_of_the_parents() {
    isolated(|| {
        let (cache, probe) = open("");
        let exact = mrcache::AcquireOptions::new().uncached();
        let uncached = cache.acquire_with(page(9), 1, Access::LOCAL_READ, exact).unwrap();
        let handles = [take(&cache, pages(0, 1)), take(&cache, pages(0, 1))];
        in_fork(|| {
            assert!(handles.iter().all(|handle| handle.is_retired() && *handle.key() == 2));
            assert_eq!([0, 0].map(|_| key(&cache, pages(0, 1))), [3, 3]);
            in_fork(|| assert_eq!(key(&cache, pages(0, 1)), 4));
            mrcache::monitor::manual::report(pages(0, 1));
            eventually("the child has a background thread", || !probe.is_live(3));
            assert_eq!(uncached.revoke().unwrap_err().kind(), ErrorKind::Forked);
            drop((handles, cache));
            assert_eq!((probe.live(), probe.get().dropped), (2, false));
        });
    });
}

#[test]
fn the_parents_entries_retire_only_on_a_kernel_that_may_share_pinned_pages() {
    isolated(|| {
        for claims_to_be_old in [false, true] {
            in_fork(|| {
                if claims_to_be_old {
                    const UNAME26: libc::c_ulong = 0x2_0000;
                    // SAFETY: this only changes what `uname` says.
                    unsafe { libc::personality(UNAME26) };
                }
                let is_old = mrcache_process::kernel_version().unwrap() < (5, 12);
                assert!(is_old || !claims_to_be_old);
                let (cache, _) = open("");
                let handle = take(&cache, pages(0, 1));
                in_fork(|| {});
                assert_eq!(handle.is_retired(), is_old);
            });
        }
    });
}

#[test]
fn monitors_none_caches_nothing() {
    let (cache, probe) = open("monitors=none");
    let memory = Pages::new(1);
    let handle = cache.acquire_addr(memory.addr, page_size(), Access::LOCAL_READ).unwrap();
    assert_eq!(handle.uncached().unwrap().reason(), UncachedReason::NoMonitor);
    drop(handle);
    assert_eq!((probe.live(), cache.monitors().count()), (0, 0));
}

#[test]
fn a_fork_handler_that_is_older_than_the_cache_may_use_it() {
    static CACHE: std::sync::OnceLock<mrcache::Cache<recorder::Recorder>> =
        std::sync::OnceLock::new();
    extern "C" fn in_child() {
        key(CACHE.get().unwrap(), pages(0, 1));
    }
    isolated(|| {
        // SAFETY: the handler is a plain function.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        let (cache, _) = open("");
        let cache = CACHE.get_or_init(|| cache);
        in_fork(|| assert_eq!(key(cache, pages(0, 1)), 1));
    });
}
