//! The calls with which a transport replaces a cache of its own.

mod recorder;

use mrcache::{
    Access, AcquireOptions, AddrRange, Cache, Capabilities, Config, ErrorKind, Handle,
    RegistrarError, UncachedReason,
};
use recorder::{Probe, Recorder, key, open, open_declaring, page, pages, take};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use testkit::{Pages, drop_privileges, isolated, page_size};
use uring_reg::Uring;

const SEND: Access = Access::LOCAL_READ;
const RECEIVE: Access = Access::LOCAL_WRITE;
const PLAIN: AcquireOptions = AcquireOptions::new();

fn with(cache: &Cache<Recorder>, range: AddrRange, access: Access) -> Handle<Recorder> {
    cache.acquire_addr(range.start(), range.len(), access).unwrap()
}

#[test]
fn find_gives_what_would_hit_and_registers_nothing() {
    let (cache, probe) = open("max_entries=0");
    let find = |range: AddrRange| {
        cache.find(range.start(), range.len(), RECEIVE, PLAIN).unwrap().map(|it| *it.key())
    };
    assert_eq!(find(pages(0, 1)), None);
    let held = take(&cache, pages(0, 4));
    assert_eq!([pages(1, 2), pages(3, 2)].map(find), [Some(1), None]);
    cache.invalidate(pages(0, 1));
    assert_eq!(find(pages(1, 2)), None);
    let counters = cache.counters();
    assert_eq!((counters.hits, counters.misses, probe.get().made), (1, 1, *held.key()));
    assert_eq!(cache.find(page(0), 0, RECEIVE, PLAIN).unwrap_err().kind(), ErrorKind::ZeroLength);
}

#[test]
fn a_buffer_that_is_sent_received_into_and_read_settles_on_one_registration() {
    let uses = [SEND, RECEIVE, Access::REMOTE_READ];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        for (options, registrations) in [("", 1), ("rights=exact", 3)] {
            let (cache, probe) = open_declaring(Capabilities::new().nested_rights(), options);
            let round = || order.map(|at| *with(&cache, pages(0, 8), uses[at]).key());
            round();
            let made = probe.get().made;
            round();
            cache.reclaim().unwrap();
            assert_eq!((probe.live(), probe.get().made), (registrations, made), "{order:?}");
        }
    }
}

#[test]
fn no_key_and_no_page_gains_a_remote_right() {
    let (cache, _) = open("rights=any");
    let both = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let _held = [(pages(0, 16), RECEIVE), (pages(20, 4), both)].map(|it| with(&cache, it.0, it.1));
    for (range, access, gets) in [
        (pages(4, 1), Access::REMOTE_READ, Access::REMOTE_READ | RECEIVE),
        (pages(20, 4), Access::REMOTE_READ, Access::REMOTE_READ),
        (pages(22, 4), RECEIVE, RECEIVE),
    ] {
        let handle = with(&cache, range, access);
        assert_eq!((handle.range(), handle.access()), (range, gets));
    }
}

#[test]
fn read_only_memory_registers_beside_writable_memory() {
    let (cache, probe) = open("rights=any");
    probe.on_register(|request| {
        match request.access().writes() && request.range().end() > page(8) {
            true => Err(RegistrarError::new(libc::EFAULT, "read-only")),
            false => Ok(()),
        }
    });
    key(&cache, pages(0, 8));
    for (range, access) in [(pages(4, 8), SEND), (pages(4, 8), Access::REMOTE_READ)] {
        assert_eq!(with(&cache, range, access).access(), access);
    }
    assert_eq!(take(&cache, pages(4, 2)).range(), pages(0, 8));
}

#[test]
fn a_tag_keeps_entries_apart_and_an_argument_does_not() {
    let (cache, probe) = open("");
    let take = |first, tag, argument| {
        let options = PLAIN.tag(tag).argument(argument);
        *cache.acquire_with(page(first), 2 * page_size(), RECEIVE, options).unwrap().key()
    };
    assert_eq!([take(0, 0, 5), take(0, 7, 6), take(0, 0, 9), take(0, 7, 9)], [1, 2, 1, 2]);
    assert_eq!([key(&cache, pages(0, 1)), take(1, u64::MAX, 8)], [1, 3]);
    let seen = |request: &mrcache::Request| (request.range(), request.tag(), request.argument());
    let seen: Vec<_> = probe.get().live.values().map(seen).collect();
    assert_eq!(seen, [(pages(0, 2), 0, 5), (pages(0, 2), 7, 6), (pages(1, 2), u64::MAX, 8)]);
}

/// A file in memory has what the cache asks of a dma-buf: an inode of its own, and a size.
fn dmabuf(len: u64) -> File {
    // SAFETY: the name is a C string, and the descriptor is new.
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"dma-buf".as_ptr(), 0)) };
    file.set_len(len).map(|()| file).unwrap()
}

#[test]
fn a_dmabuf_is_cached_by_its_identity_though_no_monitor_knows_its_addresses() {
    isolated(|| {
        let (cache, probe) = open("monitors=auto");
        let offsets = Arc::new(std::sync::Mutex::new(Vec::new()));
        let log = offsets.clone();
        probe.on_register(move |request| {
            log.lock().unwrap().push(request.export_dmabuf().ok().map(|it| it.offset));
            Ok(())
        });
        let take = |file: &File, at: usize, offset: u64| {
            // SAFETY: the file is open until the call has returned.
            let options = unsafe { PLAIN.dmabuf(file.as_raw_fd(), offset) };
            cache.acquire_with(page(0) + at, 1000, RECEIVE, options).unwrap()
        };
        let (one, other) = (dmabuf(1 << 20), dmabuf(1 << 20));
        assert_eq!(take(&one, 0, 64).range(), AddrRange::new(page(0), 1000).unwrap());
        assert_eq!(*take(&one.try_clone().unwrap(), 0, 64).key(), 1);
        assert_eq!(take(&one, 500, 564).range(), AddrRange::new(page(0), 1500).unwrap());
        assert_eq!([take(&other, 0, 64), take(&one, 0, 0)].map(|it| *it.key()), [3, 4]);
        assert_eq!(key(&cache, AddrRange::new(page(0), 10).unwrap()), 5);
        assert_eq!(*offsets.lock().unwrap(), [Some(64), Some(64), Some(64), Some(0), None]);

        cache.invalidate(pages(0, 1));
        assert_eq!(*take(&other, 0, 64).key(), 6);
        let nameless = take(&dmabuf(0), 0, 0).uncached().unwrap();
        assert_eq!(nameless.reason(), UncachedReason::Unwatchable);
    });
}

#[test]
fn registrations_keep_to_the_declared_alignment_and_length() {
    let device =
        Capabilities::new().alignment(4 * page_size()).largest_registration(16 * page_size());
    let (cache, _) = open_declaring(device, "");
    assert_eq!(take(&cache, pages(5, 1)).range(), pages(4, 4));
    assert_eq!(take(&cache, pages(5, 12)).range(), pages(4, 16));
    assert_eq!(take(&cache, pages(16, 8)).range(), pages(16, 8), "a merge would be too long");
    let unaligned = AddrRange::new(page(100) + 8, 16 * page_size()).unwrap();
    assert_eq!([0, 1].map(|_| take(&cache, unaligned).range()), [unaligned; 2]);

    let error = cache.acquire_addr(page(0), 16 * page_size() + 1, SEND).unwrap_err();
    let names = |len: usize| error.to_string().contains(&format!("{len} bytes"));
    assert!(
        error.kind() == ErrorKind::TooLarge
            && names(16 * page_size())
            && names(16 * page_size() + 1)
    );
    assert_eq!((cache.counters().hits, cache.counters().misses), (1, 4));
}

#[test]
fn a_request_that_outlives_its_descriptor_exports_no_other_file() {
    let ((cache, probe), file) = (open(""), dmabuf(1 << 20));
    // SAFETY: the file is open during the call.
    let options = unsafe { PLAIN.dmabuf(file.as_raw_fd(), 0) };
    let handle = cache.acquire_with(page(0), 1, SEND, options).unwrap();
    let kept = probe.get().live[handle.key()];
    assert!(kept.export_dmabuf().is_ok());
    // SAFETY: both descriptors are ours.
    assert!(unsafe { libc::dup2(dmabuf(1 << 20).as_raw_fd(), file.as_raw_fd()) } >= 0);
    assert!(kept.export_dmabuf().is_err());
}

#[test]
fn alignment_never_reaches_beyond_the_callers_dmabuf() {
    let (cache, _) = open_declaring(Capabilities::new().alignment(4 * page_size()), "");
    // It lies on the pages from 2 to 13.
    let file = dmabuf(12 * page_size() as u64);
    for (at, gets) in [(3, pages(3, 1)), (5, pages(4, 4)), (12, pages(12, 1))] {
        // SAFETY: the file is open until the calls have returned.
        let options = unsafe { PLAIN.dmabuf(file.as_raw_fd(), ((at - 2) * page_size()) as u64) };
        for (options, gets) in [(options, gets), (options.uncached(), pages(at, 1))] {
            let handle = cache.acquire_with(page(at), page_size(), RECEIVE, options).unwrap();
            assert_eq!(handle.range(), gets);
        }
    }
}

#[test]
fn a_buffer_is_cached_though_its_aligned_range_has_a_hole() {
    isolated(|| {
        let (unit, memory) = (4 * page_size(), Pages::new(8));
        let start = memory.addr.next_multiple_of(unit);
        let (cache, _) = open_declaring(Capabilities::new().alignment(unit), "monitors=auto");
        // SAFETY: the page is the test's own, and nothing uses it.
        unsafe { libc::munmap((start + 2 * page_size()) as *mut _, page_size()) };
        let buffer = AddrRange::new(start, page_size()).unwrap();
        assert_eq!([0; 2].map(|_| key(&cache, buffer)), [1; 2]);
    });
}

#[test]
fn the_defaults_follow_what_the_registrar_declares() {
    let settings = |declared, options| {
        let (cache, _) = open_declaring(declared, options);
        let value =
            |key| cache.config().settings().find(|it| it.key() == key).unwrap().value().to_string();
        ["max_entries", "rights", "fork"].map(value).join(" ")
    };
    let declared = Capabilities::new().most_registrations(40_000).nested_rights().unpin_at_fork();
    assert_eq!(settings(Capabilities::new(), ""), "16384 exact keep");
    assert_eq!(settings(declared, ""), "40000 any unpin");
    assert_eq!(settings(declared, "max_entries=9,Rights = Exact,fork=keep"), "9 exact keep");
    assert_eq!(settings(declared, "max_entries=9,max_entries=auto,fork=AUTO"), "40000 any unpin");
    let error = Config::default().with_options("rights=all").unwrap_err();
    assert!(error.to_string().contains("`exact`, `any` or `auto`"), "{error}");
}

#[test]
fn the_default_limit_counts_each_charge_to_the_lock_limit() {
    isolated(|| {
        drop_privileges(240 * page_size() as u64);
        let probe = Probe::default();
        probe.get().declared = Capabilities::new().lock_charges(3);
        let cache =
            Cache::new(probe.recorder(), Config::default().with_monitors("manual").unwrap());
        let cache = cache.unwrap();
        (0..100).for_each(|index| _ = key(&cache, pages(index, 1)));
        assert_eq!(probe.live(), 40);
    });
}

#[test]
fn io_uring_keeps_as_many_entries_as_its_table_has_slots() {
    isolated(|| {
        let cache = match Uring::with_slots(300) {
            Ok(ring) => Cache::new(ring, Config::default()).unwrap(),
            Err(why) => return testkit::skip(&why.to_string()),
        };
        let memory = Pages::new(300);
        for access in [RECEIVE, SEND] {
            (0..300).for_each(|at| drop(cache.acquire_addr(memory.page(at), 1, access).unwrap()));
        }
        assert_eq!((cache.counters().misses, cache.counters().evictions), (300, 0));
        assert!(cache.config().to_string().contains("max_entries=300"));
    });
}

#[test]
fn one_word_stands_for_all_the_canonical_handles_of_a_registration() {
    let (cache, probe) = open("background=off");
    let words = [0, 1, 2].map(|first| take(&cache, pages(first, 4 - first)).canonical().into_raw());
    assert_eq!(words, [words[0]; 3]);
    cache.flush().unwrap();
    for _ in words {
        assert_eq!(probe.live(), 1);
        // SAFETY: the word is turned back as often as it was given.
        drop(unsafe { Handle::<Recorder>::from_raw(words[0]) });
    }
    assert_eq!(probe.live(), 0);
}

#[test]
fn evict_takes_one_idle_entry_at_a_time_and_retired_ones_first() {
    let (cache, probe) = open("background=off");
    (0..4).for_each(|index| _ = key(&cache, pages(index, 1)));
    let held = [take(&cache, pages(0, 1)), take(&cache, pages(1, 1)).canonical()];
    cache.invalidate(pages(3, 1));
    for left in [&[1, 2, 3][..], &[1, 2]] {
        assert!(cache.evict().unwrap());
        assert!(probe.get().live.keys().eq(left));
    }
    assert!(!cache.evict().unwrap() && held.iter().all(|handle| !handle.is_retired()));
    drop(held);
    assert_eq!([0; 3].map(|_| cache.evict().unwrap()), [true, true, false]);
}

#[test]
fn an_uncached_key_is_exact_whatever_the_alignment() {
    let (cache, _) = open_declaring(Capabilities::new().alignment(16 * page_size()), "");
    let handle = cache.acquire_with(page(20) + 7, 100, Access::REMOTE_WRITE, PLAIN.uncached());
    assert_eq!(handle.unwrap().range(), AddrRange::saturating(page(20) + 7, 100));
}

#[test]
fn exact_keys_start_and_end_with_the_buffer_and_are_cached() {
    let declared = Capabilities::new().exact_ranges().nested_rights().alignment(page_size());
    let (cache, probe) = open_declaring(declared, "");
    let range_of = |offset, len, access| {
        let range = cache.acquire_addr(page(0) + offset, len, access).unwrap().range();
        (range.start() - page(0), range.len())
    };
    for _ in 0..3 {
        for (offset, len) in [(8, 3000), (16, 100), (16, 101), (2000, 2000)] {
            assert_eq!(range_of(offset, len, Access::REMOTE_WRITE), (offset, len));
        }
        assert_eq!([range_of(8, 5000, RECEIVE), range_of(16, 50, RECEIVE)], [(8, 5000); 2]);
    }
    assert_eq!(probe.get().made, 5);
}

#[test]
fn a_dma_buf_goes_when_another_takes_its_addresses() {
    let (cache, probe) = open("background=off");
    let take_new = |tag| {
        let file = dmabuf(4 * page_size() as u64);
        // SAFETY: the file is open until the call has returned.
        let options = unsafe { PLAIN.tag(tag).dmabuf(file.as_raw_fd(), 0) };
        (cache.acquire_with(page(0), 4 * page_size(), RECEIVE, options).unwrap(), file)
    };
    let (other_tag, held) = (*take_new(7).0.key(), take_new(0));
    let _files: Vec<_> = (0..50).map(|_| take_new(0).1).collect();
    cache.reclaim().unwrap();
    assert!(probe.live() == 3 && probe.is_live(other_tag) && probe.is_live(*held.0.key()));
}
