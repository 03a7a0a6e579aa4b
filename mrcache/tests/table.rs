//! The table's shapes, through the cache: crowded leaves, every level, and addresses that share
//! their slots.

mod recorder;

use mrcache::{Access, AddrRange, Cache};
use recorder::{Recorder, open, page, pages, take};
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
                live.push(cache.acquire_addr(range.start(), range.len(), access).unwrap());
                live.retain(|handle| !handle.is_retired()); // A merge replaces some.
                continue;
            }
            let event = range(&mut rng, 60);
            cache.invalidate(event);
            live.retain(|handle| {
                let is_hit = handle.range().overlaps(event);
                assert_eq!(handle.is_retired(), is_hit, "seed {seed}, step {step}: {handle:?}");
                !is_hit
            });
        }
        let misses = cache.counters().misses;
        for handle in &live {
            let last = handle.range().end() - 1;
            drop(cache.acquire_addr(last, 1, handle.access()).unwrap());
        }
        assert_eq!((cache.counters().misses, live.len() > 32), (misses, true), "seed {seed}");
        drop(live);
        cache.flush().unwrap();
        assert_eq!(probe.live(), 0);
    }
}

fn is_quick(cache: &Cache<Recorder>, index: usize) -> bool {
    let (addr, len, access) = (page(index), page_size(), Access::LOCAL_WRITE);
    let attempt = || {
        let go_on = |attempt| drop(cache.go_on(addr, len, access, attempt).unwrap());
        cache.quick_hit(addr, len, access).map_err(go_on).is_ok()
    };
    // The hit that comes to the end of the thread's slots is a slow one.
    attempt() || attempt()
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
