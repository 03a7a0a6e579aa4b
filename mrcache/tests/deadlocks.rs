//! The orders of events that have deadlocked other caches, each forced.

#[cfg(target_arch = "x86_64")]
#[path = "stepping/places.rs"]
mod places;
mod recorder;
#[cfg(target_arch = "x86_64")]
mod stepping;

use mrcache::{Access, AddrRange};
use recorder::{key, open, take};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use testkit::{Pages, isolated, page_size};

/// The page that the allocator or a signal handler discards, if any.
static VICTIM: AtomicUsize = AtomicUsize::new(0);
static PURGES: AtomicUsize = AtomicUsize::new(0);

fn discard(page: usize) {
    // SAFETY: the tests keep the page mapped, and nothing in it.
    unsafe { libc::madvise(page as *mut _, page_size(), libc::MADV_DONTNEED) };
}

/// Gives pages back inside every call, as jemalloc may.
struct Purging;

impl Purging {
    fn purge() {
        if let page @ 1.. = VICTIM.load(SeqCst) {
            discard(page);
            PURGES.fetch_add(1, SeqCst);
        }
    }
}

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Purging {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::purge();
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        Self::purge();
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Purging = Purging;

fn span(memory: &Pages, first: usize, count: usize) -> AddrRange {
    AddrRange::new(memory.page(first), count * page_size()).unwrap()
}

#[test]
fn allocator_re_entry() {
    isolated(|| {
        let memory = Pages::new(64);
        let (watcher, _) = open("monitors=memhooks");
        for monitors in ["memhooks", "memhooks+uffd"] {
            let before = take(&watcher, span(&memory, 0, 1));
            VICTIM.store(memory.addr, SeqCst);
            let subscription =
                mrcache::monitor::subscribe(span(&memory, 1, 1), |_| drop(vec![1])).unwrap();
            let (cache, probe) = open(&format!("monitors={monitors},max_entries=8"));
            let allocate = |_: &mrcache::Request| {
                std::hint::black_box(vec![1]);
                Ok(())
            };
            probe.on_register(allocate);
            probe.on_deregister(allocate);
            for first in 1..60 {
                key(&cache, span(&memory, first, 2));
                // The registrar's allocation discards the page that it is registering.
                assert!(take(&cache, span(&memory, 0, 1)).uncached().is_some());
                memory.discard(first / 2, 1);
            }
            assert!(cache.acquire_addr(1, usize::MAX, Access::LOCAL_READ).is_err());
            cache.flush().unwrap();
            drop((cache, subscription));
            VICTIM.store(0, SeqCst);
            assert!(before.is_retired() && probe.live() == 0 && PURGES.load(SeqCst) > 100);
        }
    });
}

#[cfg(target_arch = "x86_64")]
mod at_every_instruction {
    use super::*;
    use std::io::{Read, Write};
    use std::sync::OnceLock;

    static TARGET: AtomicUsize = AtomicUsize::new(0);
    static STOPS: AtomicUsize = AtomicUsize::new(0);

    /// Steps through a miss, a hit, a merge, a clone, an eviction, an event and a flush, while
    /// `stop` discards the target page, which shares its slots in the table with theirs.
    fn step_through_the_cache(stop: fn()) {
        let memory = Pages::new(16);
        let (cache, probe) = open("monitors=memhooks,background=off,max_entries=2");
        let neighbour =
            cache.acquire_addr(memory.addr, 3 * page_size(), Access::REMOTE_READ).unwrap();
        TARGET.store(memory.addr, SeqCst);
        places::stop_at_each(stop, || {
            key(&cache, span(&memory, 1, 2));
            drop(take(&cache, span(&memory, 1, 1)).clone());
            [2, 6, 8].into_iter().for_each(|first| _ = key(&cache, span(&memory, first, 2)));
            // The flush's walk of the table is not stepped to its end, so this one is.
            cache.invalidate(span(&memory, 8, 1));
            [12, 0].into_iter().for_each(|first| _ = key(&cache, span(&memory, first, 1)));
            cache.flush().unwrap();
        });
        let counters = cache.counters();
        assert!(
            counters.hits == 1 && counters.merges == 1 && counters.evictions > 0,
            "{counters:?}"
        );
        assert!(neighbour.is_retired() && probe.live() == 1 && STOPS.load(SeqCst) > 5000);
    }

    #[test]
    fn an_unmap_from_a_signal_handler_completes() {
        fn unmap() {
            let (page, flags) =
                (TARGET.load(SeqCst) as *mut _, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: the page is the test's, and nothing is in it. No other thread maps memory.
            unsafe {
                libc::munmap(page, page_size());
                libc::mmap(page, page_size(), libc::PROT_READ, flags | libc::MAP_FIXED, -1, 0);
            }
            STOPS.fetch_add(1, SeqCst);
        }
        isolated(|| step_through_the_cache(unmap));
    }

    #[test]
    fn a_stream_of_merges_cannot_keep_an_event_walking() {
        static CACHE: OnceLock<mrcache::Cache<recorder::Recorder>> = OnceLock::new();
        const PERIOD: usize = 300;
        const ROUNDS: usize = 200;
        extern "C" fn merge(_: libc::c_int, _: &libc::siginfo_t, _: &mut libc::ucontext_t) {
            let step = STOPS.fetch_add(1, SeqCst);
            if step.is_multiple_of(PERIOD) && step < PERIOD * ROUNDS {
                let first = step / PERIOD * 4;
                [first, first + 1]
                    .into_iter()
                    .for_each(|first| _ = key(CACHE.get().unwrap(), recorder::pages(first, 2)));
            }
        }
        isolated(|| {
            let cache = CACHE.get_or_init(|| open("background=off").0);
            let elsewhere = AddrRange::new(1 << 30, 256 << 20).unwrap();
            stepping::step_through(merge, || cache.invalidate(elsewhere));
            assert!(cache.counters().merges > 1 && STOPS.load(SeqCst) < PERIOD * ROUNDS);
        });
    }

    #[test]
    fn lock_inversion() {
        static PIPES: OnceLock<[(std::io::PipeReader, std::io::PipeWriter); 2]> = OnceLock::new();
        fn wait_for_the_other() {
            let [(_, go), (done, _)] = PIPES.get().unwrap();
            { go }.write_all(&[0]).and_then(|()| { done }.read_exact(&mut [0])).unwrap();
            STOPS.fetch_add(1, SeqCst);
        }
        isolated(|| {
            let [(go, _), (_, done)] =
                PIPES.get_or_init(|| [0, 1].map(|_| std::io::pipe().unwrap()));
            std::thread::spawn(move || {
                while { go }.read_exact(&mut [0]).is_ok() {
                    discard(TARGET.load(SeqCst));
                    { done }.write_all(&[0]).unwrap();
                }
            });
            step_through_the_cache(wait_for_the_other);
        });
    }
}
