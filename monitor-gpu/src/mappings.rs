//! Buffers that span several mappings, as those of PyTorch's expandable segments do.
//!
//! No driver reports an unmap, and each mapping can be replaced by itself. So a run of mappings is
//! described as one allocation whose ID is a digest of theirs, and checking it asks about each one.
//! That needs no list, and so no lock and no memory. Replacing one mapping always changes the
//! digest; replacing several leaves it the same once in 2^64 times.
//!
//! A hit that wants only a part of a run compares the mappings there with those that are watched.
//! That is enough, because no watched mapping is forgotten without an event.

use crate::Driver;
use monitor_core::{AddrRange, Allocation, Refusal};
use std::iter;

/// One ID that stands for two. It changes whenever exactly one of them does.
pub fn combine(first: u64, second: u64) -> u64 {
    // Each step can be undone, and together they spread every bit over the whole word.
    let scramble = |word: u64| (word ^ word >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    scramble(scramble(scramble(first))) ^ second
}

/// The allocations and mappings that `range` touches, up to the first byte that is in none.
pub(crate) fn touched(
    driver: &impl Driver,
    range: AddrRange,
) -> impl Iterator<Item = Result<Allocation, Refusal>> {
    let mut next = Some(range.start());
    iter::from_fn(move || {
        let found = driver.classify(next.take()?).transpose()?;
        next = found.as_ref().ok().map(|it| it.range.end()).filter(|end| *end < range.end());
        Some(found)
    })
}

/// The allocation at the start of `range`. If that is a mapping, those of the same device that
/// follow it in `range` are joined to it.
pub(crate) fn cover(driver: &impl Driver, range: AddrRange) -> Result<Option<Allocation>, Refusal> {
    let mut parts = touched(driver, range);
    let Some(mut run) = parts.next().transpose()? else { return Ok(None) };
    while run.is_mapped
        && let Some(part) = parts.next().transpose()?
        && (part.is_mapped, part.kind, part.device) == (true, run.kind, run.device)
    {
        (run.range, run.id) = (run.range.hull(part.range), combine(run.id, part.id));
        run.mappings += 1;
    }
    Ok(Some(run))
}

/// The mappings that lie where `run` did now, up to the first that does not fit it.
#[inline]
pub(crate) fn parts(driver: &impl Driver, run: &Allocation) -> impl Iterator<Item = Allocation> {
    let mut next = run.range.start();
    iter::from_fn(move || {
        let (range, id) = (next < run.range.end()).then(|| driver.mapping(next))??;
        let fits = range.start() == next && !range.is_empty() && range.end() <= run.range.end();
        let mut part = *run;
        (part.range, part.id, part.mappings, next) = (range, id, 1, range.end());
        fits.then_some(part)
    })
}

/// Whether every mapping of `run` is still the one that it was.
#[inline]
pub(crate) fn is_intact(driver: &impl Driver, run: &Allocation) -> bool {
    let ends_and_ids = parts(driver, run).map(|part| (part.range.end(), part.id));
    ends_and_ids.reduce(|(_, digest), (end, id)| (end, combine(digest, id)))
        == Some((run.range.end(), run.id))
}
