//! The bounds and the ID of a mapping, from a driver that may refuse to give them.
//!
//! The header defines attributes for both, and does not list them among those that its queries
//! support. So they are asked for in one call, then one by one, and at last done without.

use crate::sys::{Attribute::*, Cuda, Unlisted};
use monitor_core::AddrRange;
use monitor_gpu::combine;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether the process's driver gives the unlisted attributes only one by one.
static ANSWERS_SINGLY: AtomicBool = AtomicBool::new(false);
/// Whether two mappings of one reservation have had different buffer IDs.
static NUMBERS_MAPPINGS: AtomicBool = AtomicBool::new(false);

/// The bytes and the ID of the mapping that contains `addr`.
#[inline]
pub(crate) fn describe(cuda: &Cuda, addr: usize) -> Option<(AddrRange, u64)> {
    let checked = |[start, len, buffer, block]: [u64; 4]| {
        let range = AddrRange::saturating(start as usize, len as usize);
        let is_whole = buffer != 0 && block != 0 && range.contains(AddrRange::saturating(addr, 1));
        // The header promises only that the block's ID tells one physical allocation from another.
        is_whole.then(|| (range, combine(buffer, block)))
    };
    if !ANSWERS_SINGLY.load(Relaxed)
        && let Some(found) = cuda.mapping_attributes(addr).ok().and_then(checked)
    {
        return Some(found);
    }
    let buffer = buffer_id(cuda, addr)?;
    let ask = |which| cuda.unlisted(addr, which).ok();
    let singly = || {
        let block = ask(Unlisted::BlockId)?;
        checked([ask(Unlisted::MappingStart)?, ask(Unlisted::MappingSize)?, buffer, block])
    };
    let found = singly();
    if found.is_some() && !ANSWERS_SINGLY.load(Relaxed) {
        ANSWERS_SINGLY.store(true, Relaxed);
    }
    found.or_else(|| by_buffer_id(cuda, addr, buffer))
}

/// The buffer ID might be that of the whole reservation, and stay when a mapping is replaced. So it
/// serves alone only once it has been seen to differ from a neighbouring mapping's.
#[cold]
fn by_buffer_id(cuda: &Cuda, addr: usize, buffer: u64) -> Option<(AddrRange, u64)> {
    let range = cuda.address_range(addr).ok()?;
    if !NUMBERS_MAPPINGS.load(Relaxed) {
        let reserved = reservation(cuda, addr)?;
        let neighbours = [range.start().wrapping_sub(1), range.end()].into_iter();
        let mut inside = neighbours.filter(|it| reserved.contains(AddrRange::saturating(*it, 1)));
        inside.find(|it| buffer_id(cuda, *it).is_some_and(|other| other != buffer))?;
        NUMBERS_MAPPINGS.store(true, Relaxed);
    }
    range.contains(AddrRange::saturating(addr, 1)).then_some((range, buffer))
}

#[inline]
pub(crate) fn buffer_id(cuda: &Cuda, addr: usize) -> Option<u64> {
    let [id] = cuda.attributes(addr, [BufferId]).ok()?;
    (id != 0).then_some(id)
}

/// The reservation around a mapping.
pub(crate) fn reservation(cuda: &Cuda, addr: usize) -> Option<AddrRange> {
    let [start, len] = cuda.attributes(addr, [RangeStart, RangeSize]).ok()?;
    Some(AddrRange::saturating(start as usize, len as usize))
}
