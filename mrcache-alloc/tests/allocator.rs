//! The allocator on a registrar that keeps a ledger, and on io_uring's pins.

use mrcache::{Access, AddrRange, Cache, Config, ErrorKind, Registrar, RegistrarError, Request};
use mrcache_alloc::{Allocator, Buffer, Error};
use std::io::Read;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use testkit::{eventually, in_fork, isolated, with_each_allocation_failing, with_memory};
use uring_reg::Uring;

#[global_allocator]
static HEAP: testkit::FailingHeap = testkit::FailingHeap;

const MIB: usize = 1 << 20;

/// The live registrations, and how many have been made.
#[derive(Clone, Default)]
struct Ledger(Arc<Mutex<(Vec<AddrRange>, usize)>>);

impl Ledger {
    fn bytes(&self) -> usize {
        self.0.lock().unwrap().0.iter().map(|range| range.len()).sum()
    }

    fn made(&self) -> usize {
        self.0.lock().unwrap().1
    }
}

impl Registrar for Ledger {
    type Key = AddrRange;

    fn register(&self, request: &Request) -> Result<AddrRange, RegistrarError> {
        let mut ledger = self.0.lock().unwrap();
        with_memory(|| ledger.0.push(request.range()));
        ledger.1 += 1;
        Ok(request.range())
    }

    fn deregister(&self, key: AddrRange) -> Result<(), RegistrarError> {
        self.0.lock().unwrap().0.retain(|range| *range != key);
        Ok(())
    }
}

fn open<R: Registrar>(registrar: R, options: &str) -> Arc<Cache<R>> {
    Arc::new(Cache::new(registrar, Config::default().with_options(options).unwrap()).unwrap())
}

fn allocator(options: &str, max_bytes: usize) -> (Allocator<Ledger>, Ledger) {
    let ledger = Ledger::default();
    let allocator = Allocator::new(open(ledger.clone(), options), Access::REMOTE_READ);
    (allocator.with_max_bytes(max_bytes), ledger)
}

#[test]
fn random_buffers_are_apart_aligned_and_covered_by_their_keys() {
    let (allocator, ledger) = allocator("", usize::MAX);
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::<Buffer<Ledger>>::new());
    for _ in 0..10_000 {
        if live.len() == 200 {
            drop(live.swap_remove(random.usize(..200)));
        }
        let bits = random.u32(0..23);
        let len = random.usize(1..=1 << bits);
        let buffer = allocator.alloc(len).unwrap();
        let range = AddrRange::saturating(buffer.addr(), buffer.len());
        assert_eq!((buffer.len(), buffer.addr() % if len < 4096 { 256 } else { 4096 }), (len, 0));
        assert!(buffer.key().contains(range) && buffer.handle().access() == Access::REMOTE_READ);
        assert!(live.iter().all(|it| !AddrRange::saturating(it.addr(), it.len()).overlaps(range)));
        live.push(buffer);
    }
    assert!(ledger.made() < 30, "{} registrations", ledger.made());
    drop(live);
    allocator.trim();
    assert_eq!((allocator.reserved_bytes(), ledger.bytes()), (0, 0));
}

#[test]
fn a_loop_registers_once_and_growing_buffers_leave_no_trail() {
    let (allocator, ledger) = allocator("", usize::MAX);
    (0..100).for_each(|_| drop(allocator.alloc(64 * MIB).unwrap()));
    assert_eq!((ledger.made(), ledger.bytes()), (1, 64 * MIB));
    (65..=128).for_each(|mib| drop(allocator.alloc(mib * MIB).unwrap()));
    assert_eq!(allocator.reserved_bytes(), 128 * MIB);
}

#[test]
fn all_of_the_bound_can_be_used_and_no_more() {
    let (allocator, _) = allocator("", 8 * MIB);
    for len in [256, 4096, 8 * MIB, MIB, 65536] {
        let all: Vec<_> = (0..8 * MIB / len).map(|_| allocator.alloc(len).unwrap()).collect();
        let error = allocator.alloc(len).unwrap_err();
        assert!(matches!(error, Error::Full { reserved, .. } if reserved == 8 * MIB), "{error}");
        drop(all);
    }
}

#[test]
fn impossible_lengths_are_refused_and_cost_nothing() {
    for bound in [8 * MIB, usize::MAX] {
        let (allocator, ledger) = allocator("", bound);
        drop(allocator.alloc(1).unwrap());
        assert!(matches!(allocator.alloc(0), Err(Error::ZeroLength)));
        for len in [bound.saturating_add(1), usize::MAX / 2, usize::MAX] {
            assert!(matches!(allocator.alloc(len), Err(Error::Full { .. })));
        }
        assert_eq!((ledger.made(), ledger.bytes()), (1, 2 * MIB));
    }
}

#[test]
fn threads_that_start_at_once_share_a_small_bound() {
    let ((allocator, _), start) = (allocator("", 2 * MIB), Barrier::new(8));
    let work = || {
        start.wait();
        allocator.alloc(1000)
    };
    let all = thread::scope(|scope| [(); 8].map(|()| scope.spawn(work)).map(|it| it.join()));
    assert!(all.iter().all(|it| matches!(it, Ok(Ok(_)))), "{all:?}");
}

#[test]
fn buffers_that_another_thread_frees_are_used_again() {
    let (allocator, ledger) = allocator("", usize::MAX);
    let (post, completions) = mpsc::sync_channel(16);
    let progress = thread::spawn(|| {
        for (word, mark) in completions {
            // SAFETY: each word is sent once.
            let buffer = unsafe { Buffer::<Ledger>::from_raw(word) };
            assert_eq!(*buffer, [mark; 1000]);
        }
    });
    for round in 0..20_000_u32 {
        let mut buffer = allocator.alloc(1000).unwrap();
        buffer.fill(round as u8);
        post.send((buffer.into_raw(), round as u8)).unwrap();
    }
    drop(post);
    progress.join().unwrap();
    assert_eq!(ledger.made(), 1);
}

#[test]
fn idle_memory_goes_back_by_itself_and_a_held_buffer_stays() {
    let (allocator, ledger) = allocator("", usize::MAX);
    let held = allocator.alloc(2 * MIB).unwrap();
    drop([allocator.alloc(100).unwrap(), allocator.alloc(100 * MIB).unwrap()]);
    eventually("only the held chunk is left", || ledger.bytes() == held.len());
    assert_eq!(allocator.reserved_bytes(), held.len());
}

#[test]
fn idle_memory_goes_back_though_the_first_buffer_could_start_no_thread() {
    isolated(|| {
        let (allocator, ledger) = allocator("", usize::MAX);
        drop(testkit::beside_a_slow_load(|| allocator.alloc(100).unwrap()));
        drop(allocator.alloc(10 * MIB).unwrap());
        eventually("no chunk is left", || ledger.bytes() == 0);
    });
}

#[test]
fn a_buffer_outlives_its_allocator_and_then_takes_its_chunk_along() {
    for options in ["", "background=off", "monitors=none"] {
        let (allocator, ledger) = allocator(options, usize::MAX);
        let mut buffer = allocator.alloc(100).unwrap();
        drop((allocator.alloc(100), allocator.alloc(10 * MIB), allocator));
        buffer.fill(1);
        assert!(ledger.0.lock().unwrap().0.contains(buffer.key()));
        drop(buffer);
        assert_eq!(ledger.bytes(), 0, "{options}");
    }
}

#[test]
fn closing_while_other_threads_free_lets_go_of_the_cache() {
    let cache = open(Ledger::default(), "huge_pages=off");
    for _ in 0..200 {
        let allocator = Allocator::new(cache.clone(), Access::REMOTE_READ);
        let start = Barrier::new(3);
        thread::scope(|scope| {
            for _ in 0..2 {
                let buffers: Vec<_> = (0..500).map(|_| allocator.alloc(100).unwrap()).collect();
                scope.spawn(|| (start.wait(), drop(buffers)));
            }
            start.wait();
            drop(allocator);
        });
        assert_eq!(Arc::strong_count(&cache), 1);
    }
}

#[test]
fn closing_leaves_no_chunk_pinned_in_a_cache_that_stays_open_and_has_no_thread() {
    let ledger = Ledger::default();
    let cache = open(ledger.clone(), "background=off");
    let allocator = Allocator::new(cache.clone(), Access::REMOTE_READ);
    let buffer = allocator.alloc(100).unwrap();
    drop((allocator.alloc(10 * MIB), allocator));
    assert_eq!(ledger.bytes(), 2 * MIB);
    drop(buffer);
    assert_eq!(ledger.bytes(), 0);
}

#[test]
fn a_buffer_as_long_as_the_bound_is_told_what_chunk_it_needs() {
    let error = allocator("", 102 * MIB).0.alloc(102 * MIB).unwrap_err().to_string();
    assert!(error.contains(&format!("chunk of {} bytes", 104 * MIB)), "{error}");
}

#[test]
fn a_forked_child_starts_afresh() {
    isolated(|| {
        let (allocator, _) = allocator("", usize::MAX);
        let inherited = allocator.alloc(100).unwrap();
        let parents = *inherited.key();
        in_fork(move || {
            drop(inherited);
            assert_eq!(allocator.reserved_bytes(), 0);
            assert!(!allocator.alloc(100).unwrap().key().overlaps(parents));
        });
    });
}

#[test]
fn each_failed_allocation_is_an_error() {
    isolated(|| {
        let cache = open(Ledger::default(), "");
        let attempt = || Allocator::new(cache.clone(), Access::LOCAL_WRITE).alloc(100).map(drop);
        let count = with_each_allocation_failing(attempt, |outcome| {
            assert!(matches!(outcome, Ok(()) | Err(Error::System(_) | Error::Register(_))));
        });
        assert!(count > 3, "{count}");
    });
}

#[test]
fn an_ordinary_user_sends_through_real_pins_up_to_the_lock_limit() {
    isolated(|| {
        testkit::drop_privileges(8 * MIB as u64);
        let Ok(uring) = Uring::new() else { return testkit::skip("io_uring is not available") };
        let cache = open(uring, "");
        let allocator = Allocator::new(cache.clone(), Access::LOCAL_WRITE).with_max_bytes(1 << 30);
        let (mut reader, writer) = std::io::pipe().unwrap();
        for (len, mark) in [(100, 1), (4 * MIB, 2), (100, 3), (5000, 4)] {
            let (mut buffer, mut sent) = (allocator.alloc(len).unwrap(), [0; 50]);
            buffer.fill(mark);
            cache
                .registrar()
                .write_fixed(&writer, buffer.key(), &buffer[len - 50..], None)
                .unwrap();
            reader.read_exact(&mut sent).unwrap();
            assert_eq!(sent, [mark; 50]);
        }
        let error = allocator.alloc(16 * MIB).unwrap_err();
        assert!(
            matches!(&error, Error::Register(it) if it.kind() == ErrorKind::LockLimit),
            "{error}"
        );
    });
}
