//! How the cost of an operation grows with the cache.

use crate::contender::{Contender, counting_cache, entries};
use crate::hits::{PASSES, requests};
use crate::{ENTRY, REQUEST, best, time};
use anyhow::{Context, Result};
use mrcache::Access;
use std::hint::black_box;
use testkit::{Pages, page_size};

fn resident_bytes() -> Result<usize> {
    let text = std::fs::read_to_string("/proc/self/statm")?;
    Ok(text.split(' ').nth(1).context("statm is cut short")?.parse::<usize>()? * page_size())
}

/// With `count` entries: the time of a miss, of a hit, and of a discard and the miss after it;
/// and the bytes that an entry costs.
pub fn entries_cost(contender: &Contender, count: usize) -> Result<Vec<f64>> {
    const DISCARDS: usize = 20_000;
    let (memory, entries) = entries(count);
    let requests = requests(entries[0], count);
    let before = resident_bytes()?;
    let miss =
        contender.expect_misses(count, || time(count, || contender.use_all(&entries, ENTRY)))?;
    let bytes = (resident_bytes()? - before) as f64 / count as f64;
    let hit = contender.expect_misses(0, || {
        best(PASSES, requests.len(), || contender.use_all(&requests, REQUEST))
    })?;
    let renew = |&request: &usize| {
        let entry = request / ENTRY * ENTRY;
        memory.discard((entry - memory.addr) / page_size(), 1);
        contender.use_all(&[entry], ENTRY)
    };
    let renewal = contender.expect_misses(DISCARDS, || {
        time(DISCARDS, || requests[..DISCARDS].iter().try_for_each(renew))
    })?;
    Ok(vec![miss, hit, renewal, bytes])
}

/// The least that a hit can cost: a random look at one of `count` cache lines, through an array
/// of pointers, in huge pages.
pub fn plain_array(count: usize) -> Result<Vec<f64>> {
    const LINE: usize = 8;
    let memory = Pages::new((count * (1 + LINE) * size_of::<usize>()).div_ceil(page_size()));
    // SAFETY: the mapping is ours, holds zeroes, and outlives the slice.
    let words = unsafe {
        libc::madvise(memory.addr as *mut _, memory.len, libc::MADV_HUGEPAGE);
        std::slice::from_raw_parts_mut(memory.addr as *mut usize, count * (1 + LINE))
    };
    let (lines, pointers) = words.split_at_mut(count * LINE);
    lines.fill(1);
    pointers.iter_mut().enumerate().for_each(|(index, pointer)| *pointer = index * LINE);
    let requests = requests(0, count);
    let pass = || {
        black_box(requests.iter().map(|addr| lines[pointers[addr / ENTRY]]).sum::<usize>());
        Ok(())
    };
    Ok(vec![best(PASSES, requests.len(), pass)?])
}

/// The time of taking, and of dropping, each of `count` handles on as many entries.
pub fn handles(options: &str, count: usize) -> Result<Vec<f64>> {
    let cache = counting_cache(options, usize::MAX)?;
    let (_memory, mut entries) = entries(count);
    let acquire = |&addr: &usize| cache.acquire_addr(addr, ENTRY, Access::LOCAL_WRITE);
    let mut held = entries.iter().map(acquire).collect::<Result<Vec<_>, _>>()?;
    held.clear();
    fastrand::Rng::with_seed(1).shuffle(&mut entries);
    let take = time(count, || {
        Ok(entries.iter().try_for_each(|addr| acquire(addr).map(|handle| held.push(handle)))?)
    })?;
    let give = time(count, || {
        held.clear();
        Ok(())
    })?;
    Ok(vec![take, give])
}
