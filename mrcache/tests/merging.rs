//! Which entries merge, and what that costs.

mod recorder;

use mrcache::{Access, AddrRange, RegistrarError};
use recorder::{key, open, page, pages, take};
use testkit::{Pages, isolated, page_size};

fn bytes(addr: usize, len: usize) -> AddrRange {
    AddrRange::new(addr, len).unwrap()
}

#[test]
fn buffers_that_share_boundary_pages_stay_apart_and_cached() {
    isolated(|| {
        const COUNT: usize = 10_000;
        let size = 2 * page_size() + 1000;
        let memory = Pages::new(COUNT * 3);
        let buffer = |index: usize| bytes(memory.addr + 16 + index * size, size);
        let (cache, probe) = open("monitors=auto");
        let pass = || (0..COUNT).map(|index| key(&cache, buffer(index))).collect::<Vec<_>>();

        let first = pass();
        assert_eq!(pass(), first);
        let counters = cache.counters();
        assert_eq!((counters.misses, counters.hits, counters.merges), (10_000, 10_000, 0));
        assert!(probe.get().bytes_ever < 2 * COUNT * size);

        memory.discard((buffer(500).start() - memory.addr) / page_size(), 1);
        let changed = (0..).zip(pass()).filter(|(index, key)| first[*index] != *key);
        assert_eq!(changed.map(|(index, _)| index).collect::<Vec<_>>(), [499, 500]);
    });
}

const ARRAY: usize = 256 << 20;

/// Takes random slices of one array; after `warm_up` of them, 99% must hit.
/// Returns how many times the array's size was ever registered.
fn cost_of_slices(seed: u64, warm_up: usize, length: impl Fn(&mut fastrand::Rng) -> usize) -> f64 {
    let (cache, probe) = open("");
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut misses_in = |requests| {
        let before = cache.counters().misses;
        for _ in 0..requests {
            let len = length(&mut rng);
            key(&cache, bytes(page(0) + rng.usize(..=ARRAY - len), len));
        }
        cache.counters().misses - before
    };
    misses_in(warm_up);
    assert!(misses_in(10_000) <= 100);
    probe.get().bytes_ever as f64 / ARRAY as f64
}

#[test]
fn random_slices_of_one_array_settle_into_hits() {
    for seed in 0..3 {
        for (longest, warm_up) in [(64 << 10, 100_000), (1 << 20, 10_000), (16 << 20, 10_000)] {
            assert!(cost_of_slices(seed, warm_up, |rng| rng.usize(1..=longest)) < 20.0);
        }
        assert!(cost_of_slices(seed, 10_000, |rng| 2_f64.powf(rng.f64() * 28.0) as usize) < 20.0);
    }
}

/// Each new lowest start or highest end must miss, and costs half the array, so luck matters.
#[test]
fn slices_between_two_random_points_cost_under_twenty_arrays_on_average() {
    let length = |rng: &mut fastrand::Rng| rng.usize(..ARRAY).abs_diff(rng.usize(..ARRAY)).max(1);
    let costs: Vec<_> = (0..20).map(|seed| cost_of_slices(seed, 10_000, length)).collect();
    println!("{costs:.1?}");
    assert!(costs.iter().sum::<f64>() / 20.0 < 20.0);
}

#[test]
fn a_sliding_window_costs_no_more_than_five_times_its_bytes() {
    let (cache, probe) = open("");
    for first in 0..2000 {
        key(&cache, pages(first, 4));
    }
    assert!(probe.get().bytes_ever <= 5 * 2000 * 4 * page_size());
}

#[test]
fn overlapping_requests_merge_and_the_old_entry_stays_valid_while_held() {
    let (cache, probe) = open("");
    let old = take(&cache, pages(0, 8));
    let merged = take(&cache, pages(4, 8));
    assert_eq!(merged.range(), pages(0, 12));
    assert_eq!(key(&cache, pages(0, 1)), *merged.key());
    cache.reclaim().unwrap();
    assert!(probe.is_live(*old.key()));
    drop(old);
    cache.reclaim().unwrap();
    assert_eq!((probe.live(), cache.counters().merges), (1, 1));
    assert_eq!(probe.get().retired, [1]);
}

#[test]
fn a_held_entry_outlasts_the_wider_one_that_replaced_it() {
    for options in ["", "background=off", "max_entries=0", "max_entries=1"] {
        for (wider, is_held_by_a_hit) in [(pages(4, 8), false), (pages(0, 12), true)] {
            let (cache, probe) = open(options);
            let first = is_held_by_a_hit.then(|| take(&cache, pages(0, 8)));
            let pool = take(&cache, pages(0, 8));
            drop(first);
            key(&cache, wider);
            while cache.evict().unwrap() {}
            assert_eq!((key(&cache, pages(2, 1)), pool.is_retired()), (1, false), "{options}");
            drop(pool);
            cache.reclaim().unwrap();
            assert_eq!(probe.live(), 0, "{options}");
        }
    }
}

#[test]
fn entries_with_other_rights_neither_merge_nor_serve() {
    let (cache, _) = open("");
    let writable = cache
        .acquire_addr(page(0), 8 * page_size(), Access::REMOTE_WRITE | Access::REMOTE_READ)
        .unwrap();
    for range in [pages(1, 1), pages(4, 8)] {
        let readable = cache.acquire_addr(range.start(), range.len(), Access::REMOTE_READ).unwrap();
        assert_eq!((readable.range(), readable.access()), (range, Access::REMOTE_READ));
    }
    assert!(!writable.is_retired());
    cache.invalidate(pages(4, 1));
    assert_eq!(cache.counters().invalidations, 2);
}

#[test]
fn a_merge_that_the_registrar_refuses_falls_back_to_the_exact_range() {
    let (cache, probe) = open("");
    probe.on_register(|request| match request.range().len() / page_size() {
        ..=8 => Ok(()),
        _ => Err(RegistrarError::new(libc::EFAULT, "")),
    });
    let old = take(&cache, pages(0, 8));
    let new = take(&cache, pages(4, 8));
    assert_eq!((new.range(), new.uncached(), old.is_retired()), (pages(4, 8), None, false));
}

#[test]
fn an_event_on_the_merged_part_keeps_the_merge_out_of_the_cache() {
    isolated(|| {
        let (cache, probe) = open("");
        key(&cache, pages(0, 8));
        probe.on_register(|_| {
            mrcache::monitor::manual::report(pages(0, 1));
            Ok(())
        });
        let merged = take(&cache, pages(4, 8));
        assert_eq!(merged.uncached().unwrap().reason(), mrcache::UncachedReason::Raced);
        probe.on_register(|_| Ok(()));
        assert!(key(&cache, pages(0, 1)) > *merged.key());
    });
}

#[test]
fn huge_entries_and_high_addresses_are_found_and_retired() {
    let (cache, _) = open("");
    let huge = bytes(page(3), 64 << 30);
    // These two have the same place in the table.
    let (low, high) = (bytes(1 << 40, 4096), bytes((1 << 40) + (1 << 52), 4096));
    let keys = [huge, low, high].map(|range| key(&cache, range));
    assert_eq!(keys, [1, 2, 3]);
    assert_eq!(key(&cache, bytes(huge.start() + (33 << 30), 1 << 30)), 1);
    cache.invalidate(high);
    cache.invalidate(bytes(huge.end(), 1 << 39));
    assert_eq!([huge, low, high].map(|range| key(&cache, range)), [1, 2, 4]);
    cache.invalidate(bytes(huge.end() - 1, 1));
    assert_eq!(key(&cache, pages(3, 1)), 5);
    assert_eq!([bytes(4096, 1 << 55), bytes(1 << 54, 1)].map(|range| key(&cache, range)), [6, 6]);
    cache.invalidate(bytes(1 << 53, 1));
    assert_eq!(key(&cache, bytes(1 << 54, 1)), 7);
}

#[test]
fn a_merge_that_makes_the_registrar_panic_falls_back_too() {
    let (cache, probe) = open("");
    probe.on_register(|request| {
        assert!(request.range().len() <= 8 * page_size());
        Ok(())
    });
    key(&cache, pages(0, 8));
    assert_eq!(take(&cache, pages(4, 8)).range(), pages(4, 8));
}
