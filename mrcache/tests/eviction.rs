//! What a cache at its limit keeps. Each pattern runs under each kind of limit, at several sizes.

mod recorder;

use mrcache::Cache;
use recorder::{Recorder, key, open, pages, take};
use std::collections::VecDeque;
use testkit::page_size;

/// Runs `pattern` on caches that have room for a number of one-page buffers, which it is given.
fn at_each_limit(pattern: impl Fn(&Cache<Recorder>, usize)) {
    for room in [100, 1500] {
        let limits = [format!("max_entries={room}"), format!("max_bytes={}", room * page_size())];
        for options in limits.into_iter().chain(["max_entries=inf".into()]) {
            println!("room for {room} under {options}");
            let (cache, probe) = open(&format!("background=off,{options}"));
            probe.get().slots = options.ends_with("inf").then_some(room);
            pattern(&cache, room);
        }
    }
}

/// Uses each buffer so many times in a row, and returns how many missed.
fn misses(cache: &Cache<Recorder>, buffers: impl IntoIterator<Item = usize>, uses: usize) -> usize {
    let before = cache.counters().misses;
    for index in buffers {
        (0..uses).for_each(|_| _ = key(cache, pages(index, 1)));
    }
    (cache.counters().misses - before) as usize
}

const COLD: usize = 1 << 20;

#[test]
fn a_hot_set_survives_cold_traffic_between_its_uses() {
    for (hot_share, cold_share, uses) in [(90, 2, 1), (50, 50, 2), (50, 300, 1), (20, 300, 20)] {
        at_each_limit(|cache, room| {
            let (hot, cold) = (room * hot_share / 100, room * cold_share / 100);
            misses(cache, 0..hot, 1);
            for step in 0..4 {
                misses(cache, (0..cold).map(|index| COLD + step * cold + index), uses);
                assert_eq!(misses(cache, 0..hot, 1), 0, "{hot} hot and {cold} cold");
            }
        });
    }
}

#[test]
fn a_hot_set_survives_cold_traffic_of_mixed_lengths() {
    for (room, longest, rarity, in_flight) in
        [(400, 40, 3, 0), (400, 40, 3, 8), (4000, 400, 20, 100), (4000, 1000, 300, 0)]
    {
        let (cache, _) = open(&format!("background=off,max_bytes={}", room * page_size()));
        let (mut rng, mut next) = (fastrand::Rng::with_seed(1), COLD);
        let mut held = VecDeque::new();
        let passes = [0; 10].map(|_| {
            let (hot_misses, end) = (misses(&cache, 0..room / 2, 1), next + 3 * room);
            while next < end {
                let most = if rng.usize(..rarity) == 0 { longest } else { 4 };
                let len = rng.usize(1..=most);
                held.push_front(take(&cache, pages(next, len)));
                held.truncate(in_flight);
                next += len;
            }
            hot_misses
        });
        assert!(passes[1..].iter().sum::<usize>() <= room / 2, "{passes:?}");
    }
}

#[test]
fn a_loop_that_is_too_long_for_the_cache_mostly_hits() {
    for (tenths, least_percent, uses) in [(11, 80, 1), (11, 80, 2), (15, 55, 1)] {
        at_each_limit(|cache, room| {
            let buffers = room * tenths / 10;
            let passes: Vec<_> = (0..10).map(|_| misses(cache, 0..buffers, uses)).collect();
            let most = buffers * (100 - least_percent) / 100;
            assert!(passes[2..].iter().all(|misses| *misses <= most), "{passes:?}");
        });
    }
}

#[test]
fn a_working_set_that_moves_is_followed_within_three_passes() {
    at_each_limit(|cache, room| {
        let len = room * 9 / 10;
        for first in [0, COLD, 2 * COLD, 0] {
            let passes = [0; 4].map(|_| misses(cache, first..first + len, 1));
            assert!(passes[3] <= len / 20, "{passes:?}");
        }
    });
}

#[test]
fn many_small_buffers_take_over_from_a_few_large_ones() {
    let (cache, _) = open(&format!("max_entries=inf,max_bytes={}", 40_000 * page_size()));
    (0..40).for_each(|index| _ = key(&cache, pages(COLD + index * 1000, 1000)));
    let passes = [0; 5].map(|_| misses(&cache, 0..36_000, 1));
    assert!(passes[4] <= 1800, "{passes:?}");
}

#[test]
fn held_entries_leave_the_whole_limit_to_idle_ones() {
    for is_held_by_a_hit in [false, true] {
        let (cache, probe) = open(&format!("background=off,max_bytes={}", 1000 * page_size()));
        is_held_by_a_hit.then(|| key(&cache, pages(COLD, 900)));
        let pool = take(&cache, pages(COLD, 900));
        let passes = [0; 4].map(|_| misses(&cache, (0..900).flat_map(|it| [it, COLD + it]), 1));
        assert!(passes[3] == 0 && !pool.is_retired(), "{passes:?}");
        drop(pool);
        cache.reclaim().unwrap();
        assert!(probe.live_bytes() <= 1000 * page_size());
    }
}

#[test]
fn a_buffer_that_could_never_be_kept_evicts_nothing() {
    let (cache, probe) = open(&format!("max_bytes={}", 100 * page_size()));
    misses(&cache, 0..100, 1);
    let pool = take(&cache, pages(COLD, 101));
    assert_eq!(misses(&cache, COLD..COLD + 101, 3), 0);
    drop(pool);
    key(&cache, pages(0, 101));
    assert_eq!((misses(&cache, 0..100, 1), probe.live()), (0, 100));
}

#[test]
fn the_background_thread_trims_what_slots_have_let_go() {
    let (cache, probe) = open("max_entries=10");
    let held: Vec<_> =
        (0..200).map(|at| (key(&cache, pages(at, 1)), take(&cache, pages(at, 1)))).collect();
    assert!(held.iter().all(|(key, handle)| key == handle.key() && !handle.is_retired()));
    drop(held);
    testkit::eventually("only the limit stays", || probe.live() == 10);
}
