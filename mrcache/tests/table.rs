//! The table's shapes, through the cache: crowded leaves, every level, and addresses that share
//! their slots.

mod recorder;

use mrcache::{Access, AcquireOptions, AddrRange, Cache, Capabilities};
use recorder::{Recorder, open, open_declaring, page, pages, take};
use testkit::page_size;

/// Addresses this far apart share their slots.
const REACH: usize = 1 << 39;

#[test]
fn an_event_retires_exactly_the_entries_that_it_overlaps() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (cache, probe) = open("background=off");
        // Ranges start and end near the edge of a slot of the root, and so of a branch too.
        let near = |rng: &mut fastrand::Rng| {
            let edge = [0, 0, 0, 64 << 20, REACH, REACH][rng.usize(..6)];
            page(0) + edge + rng.usize(..160 << 10) - (80 << 10)
        };
        let range = |rng: &mut fastrand::Rng, long: usize| {
            let start = near(rng);
            let len =
                if rng.usize(..long) == 0 { near(rng).abs_diff(start) } else { rng.usize(..9000) };
            AddrRange::new(start, len + 1).unwrap()
        };
        let mut live = Vec::new();
        for step in 0..1500 {
            if rng.usize(..8) > 0 {
                let (range, access) =
                    (range(&mut rng, 30), Access::from_bits(rng.u32(..16)).unwrap());
                let options = AcquireOptions::new().tag(rng.u64(..3) * rng.u64(..20));
                let handle = cache.acquire_with(range.start(), range.len(), access, options);
                live.push((handle.unwrap(), options));
                live.retain(|(handle, _)| !handle.is_retired()); // A merge replaces some.
                continue;
            }
            let event = range(&mut rng, 60);
            cache.invalidate(event);
            live.retain(|(handle, _)| {
                let is_hit = handle.range().overlaps(event);
                assert_eq!(handle.is_retired(), is_hit, "seed {seed}, step {step}: {handle:?}");
                !is_hit
            });
        }
        let misses = cache.counters().misses;
        for (handle, options) in &live {
            let last = handle.range().end() - 1;
            drop(cache.acquire_with(last, 1, handle.access(), *options).unwrap());
        }
        assert_eq!((cache.counters().misses, live.len() > 32), (misses, true), "seed {seed}");
        drop(live);
        cache.flush().unwrap();
        assert_eq!(probe.live(), 0);
    }
}

fn is_quick(cache: &Cache<Recorder>, index: usize) -> bool {
    is_quick_with(cache, pages(index, 1), Access::LOCAL_WRITE, 0)
}

fn is_quick_with(cache: &Cache<Recorder>, range: AddrRange, access: Access, tag: u64) -> bool {
    let (addr, len, options) = (range.start(), range.len(), AcquireOptions::new().tag(tag));
    let attempt = || {
        let go_on = |attempt| drop(cache.go_on(addr, len, access, &options, attempt).unwrap());
        cache.quick_hit(addr, len, access, &options).map_err(go_on).is_ok()
    };
    // The hit that comes to the end of the thread's slots is a slow one.
    attempt() || attempt()
}

#[test]
fn every_tag_and_every_set_of_rights_hits_quickly_on_small_and_on_huge_buffers() {
    let rights = [Access::LOCAL_READ, Access::REMOTE_READ, Access::REMOTE_WRITE];
    for (options, len) in [("rights=exact", 3), ("rights=any", 40), ("rights=any", 30_000)] {
        let (cache, _) = open(&format!("background=off,{options}"));
        let mut requests: Vec<_> = (0..3)
            .flat_map(|buffer| (0..8).map(move |tag| (pages(buffer * len, len), tag)))
            .flat_map(|(range, tag)| rights.map(|access| (range, access, tag)))
            .collect();
        fastrand::Rng::with_seed(1).shuffle(&mut requests);
        let acquire = |&(range, access, tag): &(AddrRange, Access, u64)| {
            let options = AcquireOptions::new().tag(tag);
            cache.acquire_with(range.start(), range.len(), access, options).unwrap()
        };
        requests.iter().for_each(|request| drop(acquire(request)));
        // The neighbours of the middle buffer must keep their hints when it goes.
        for is_middle_gone in [false, true] {
            cache.reclaim().unwrap();
            for &(range, access, tag) in &requests {
                let middle = AddrRange::new(range.start() + range.len() / 2, 1).unwrap();
                let is_gone = is_middle_gone && range.start() == page(len);
                let is_quick = |part| is_quick_with(&cache, part, access, tag);
                assert!(is_gone || is_quick(range) && is_quick(middle), "{range} {access:?} {tag}");
            }
            cache.invalidate(pages(len, len));
        }
    }
}

#[test]
fn exact_entries_and_long_tags_hit_quickly_and_serve_no_other_request() {
    let (cache, probe) = open_declaring(Capabilities::new().exact_ranges(), "background=off");
    let (whole, access) = (AddrRange::new(page(0) + 5, 9000).unwrap(), Access::REMOTE_WRITE);
    let tags = [0, 1, (1 << 31) - 1, 1 << 31, (1 << 31) + 509, u64::MAX];
    for (range, made) in [(whole, 6), (AddrRange::new(whole.start() + 4096, 9000).unwrap(), 12)] {
        for tag in tags {
            // It misses first.
            is_quick_with(&cache, range, access, tag);
            assert!(is_quick_with(&cache, range, access, tag), "{tag}");
        }
        assert_eq!(probe.get().made, made);
    }
    for tag in tags {
        let find = |len| cache.find(whole.start(), len, access, AcquireOptions::new().tag(tag));
        assert_eq!(probe.get().live[find(9000).unwrap().unwrap().key()].tag(), tag);
        assert!(find(8999).unwrap().is_none());
    }
}

#[test]
fn thousands_of_tags_on_one_buffer_are_each_found_evicted_and_retired() {
    for len in [1, 20, 8192] {
        let (cache, probe) = open("background=off,max_entries=3000");
        let (range, mut rng) = (pages(0, len), fastrand::Rng::with_seed(1));
        let options = |tag| AcquireOptions::new().tag(tag);
        let tags: Vec<u64> = (0..2000).flat_map(|small| [small, rng.u64(..)]).collect();
        for &tag in &tags {
            let handle = cache.acquire_with(page(0), range.len(), Access::LOCAL_READ, options(tag));
            assert_eq!(probe.get().live[handle.unwrap().key()].tag(), tag);
        }
        let kept = probe.get().live.clone();
        assert!((2900..=3000).contains(&kept.len()));
        for (key, request) in kept {
            let found = cache.find(range.end() - 1, 1, Access::LOCAL_READ, options(request.tag()));
            assert_eq!(*found.unwrap().unwrap().key(), key);
        }
        cache.invalidate(pages(len / 2, 1));
        cache.reclaim().unwrap();
        assert_eq!(probe.live(), 0);
    }
}

#[test]
fn an_entry_is_on_the_quick_path_again_once_a_later_one_on_its_pages_has_gone() {
    let (cache, _) = open("background=off");
    let buffers = [(0, 3), (3, 1), (4, 9), (13, 24), (37, 2)];
    buffers.iter().for_each(|&(first, count)| drop(take(&cache, pages(first, count))));
    assert!((0..39).all(|index| is_quick(&cache, index)));

    drop(cache.acquire_addr(page(2), 38 * page_size(), Access::REMOTE_READ).unwrap());
    cache.invalidate(pages(39, 1));
    cache.reclaim().unwrap();
    assert!((0..39).all(|index| is_quick(&cache, index)));
}

#[test]
fn an_entry_too_many_for_a_leaf_slows_no_other() {
    let (cache, _) = open("background=off");
    (0..16).rev().for_each(|index| drop(take(&cache, pages(index, 1))));
    let extra = || *cache.acquire_addr(page(12), 1, Access::REMOTE_READ).unwrap().key();
    assert_eq!([extra(), extra()], [17; 2]);
    assert!((0..16).all(|index| is_quick(&cache, index)));
}
