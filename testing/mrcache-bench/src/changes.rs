//! Workloads in which memory, or the cache's contents, keep changing.

use crate::contender::{Contender, entries};
use crate::{ENTRY, best};
use anyhow::Result;
use std::hint::black_box;
use std::sync::{Barrier, Mutex};
use std::thread;
use testkit::{Pages, page_size};

/// Many short runs, so that the best of them is free of interruptions.
const RUNS: usize = 50;
const ROUNDS: usize = 1000;

fn repeat(mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    best(RUNS, ROUNDS, || (0..ROUNDS).try_for_each(|_| round()))
}

/// Discards a page that is not cached, while `count` entries are. It is in the mapping of one
/// of them if `near`.
pub fn discard(contender: &Contender, count: usize, near: bool) -> Result<Vec<f64>> {
    let (_cached, memory) = (contender.fill(count)?, Pages::new(2 * ENTRY / page_size()));
    if near {
        contender.use_all(&[memory.addr + ENTRY], ENTRY)?;
    }
    let discard = || {
        memory.discard(0, 1);
        Ok(())
    };
    Ok(vec![repeat(discard)?])
}

pub fn map_use_unmap(contender: &Contender, touch: bool) -> Result<()> {
    let memory = Pages::new(ENTRY / page_size());
    if touch {
        // SAFETY: the page is ours.
        unsafe { (memory.addr as *mut u8).write_volatile(1) };
    }
    contender.use_all(&[memory.addr], ENTRY)
}

pub fn map_miss_unmap(contender: &Contender, touch: bool) -> Result<Vec<f64>> {
    contender.expect_misses(RUNS * ROUNDS, || Ok(vec![repeat(|| map_use_unmap(contender, touch))?]))
}

/// Streams buffers that are used once through a cache that is at its limit.
pub fn evict(contender: &Contender, limit: usize) -> Result<Vec<f64>> {
    const PASSES: usize = 8;
    let (_memory, entries) = entries((PASSES + 1) * 2 * limit);
    let mut passes = entries.chunks(2 * limit);
    let mut pass = || contender.use_all(passes.next().unwrap_or_default(), ENTRY);
    pass()?;
    contender.expect_misses(PASSES * 2 * limit, || Ok(vec![best(PASSES, 2 * limit, pass)?]))
}

/// As [`evict`] at a small limit, beside `threads` parked threads that have each hit often.
pub fn evict_beside_threads(contender: &Contender, threads: usize) -> Result<Vec<f64>> {
    let (_memory, hot) = entries(1);
    let (hits, parked, done) =
        (vec![hot[0]; 2000], Barrier::new(threads + 1), Barrier::new(threads + 1));
    contender.use_all(&hot, ENTRY)?;
    // UCX 1.22 has crashed in its first eviction after many threads had hit one entry at once.
    let turn = Mutex::new(());
    let hit_in_turn = || {
        let _turn = turn.lock();
        contender.use_all(&hits, ENTRY)
    };
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| (hit_in_turn(), parked.wait(), done.wait()));
        }
        parked.wait();
        let times = evict(contender, 4096);
        done.wait();
        times
    })
}

/// Replaces random blocks of 16 bytes to 256 KiB, and writes to each. One buffer from the same
/// allocator is cached.
pub fn malloc(contender: &Contender) -> Result<Vec<f64>> {
    const STEPS: usize = 100_000;
    let cached = vec![1_u8; ENTRY];
    contender.use_all(&[cached.as_ptr() as usize], ENTRY)?;
    let run = || {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut blocks: Vec<Vec<u8>> = vec![Vec::new(); 1000];
        for _ in 0..STEPS {
            let scale = rng.usize(4..18);
            let mut block = Vec::with_capacity(rng.usize(1 << scale..2 << scale));
            block.push(1);
            blocks[rng.usize(..1000)] = black_box(block);
        }
        Ok(())
    };
    Ok(vec![best(8, STEPS, run)?])
}
