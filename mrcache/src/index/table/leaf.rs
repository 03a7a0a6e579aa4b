//! The entries that share a branch's slot. Used on the event path: nothing here
//! allocates, locks, waits or panics.
//!
//! Each takes one *way*, however many pages it has there, so adding it, finding it and removing
//! it are a few steps. When the ways run out, the others share a last one, which is never a hint:
//! they are kept off the quick path, and keep no other entry off it.

use super::node::{Slot, Span, Word};
use crate::base::list::Linked;
use crate::base::sync::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64, LEAF_BITS};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{array, iter};

/// Of granules, and of the ways that have one entry each.
const COUNT: usize = 1 << LEAF_BITS;
const SHARED: usize = COUNT;

/// A hit reads the hints and one way, which are usually in the first cache line.
#[repr(C, align(64))]
pub(super) struct Leaf {
    /// Four bits for each granule: a way that has an entry there, if any has.
    hints: AtomicU64,
    ways: [Slot; COUNT + 1],
    /// A bit for each way that is not empty.
    used: AtomicU32,
    /// For each way, a bit for each granule of its entries, and perhaps for more.
    granules: [AtomicU16; COUNT + 1],
    spare: AtomicPtr<Self>,
}

impl Default for Leaf {
    fn default() -> Self {
        Self {
            hints: 0.into(),
            used: 0.into(),
            granules: array::from_fn(|_| 0.into()),
            ways: array::from_fn(|_| Slot::default()),
            spare: AtomicPtr::default(),
        }
    }
}

impl Linked for Leaf {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.spare
    }
}

impl Leaf {
    /// The likeliest entry at `granule`, or the empty word.
    #[inline]
    pub(super) fn hint(&self, granule: usize) -> Word {
        self.ways[(self.hints.load(Relaxed) >> (granule % COUNT * 4)) as usize % COUNT].get()
    }

    /// The ways that may have an entry in `span`, which lies within the leaf.
    #[inline]
    pub(super) fn ways_in(&self, span: Span) -> impl Iterator<Item = (usize, &Slot)> {
        self.ways_at(bits_of(span)).map(|way| (way, &self.ways[way]))
    }

    #[inline]
    fn ways_at(&self, granules: u16) -> impl Iterator<Item = usize> {
        let mut rest = self.used.load(Acquire);
        let used = iter::from_fn(move || {
            let way = (rest != 0).then(|| SHARED.min(rest.trailing_zeros() as usize));
            rest &= rest.wrapping_sub(1);
            way
        });
        used.filter(move |way| self.granules[*way].load(Relaxed) & granules != 0)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.used.load(Relaxed) == 0
    }

    /// Picks the way for an entry that the writer then adds to its chain.
    #[inline]
    pub(super) fn open_way(&self, span: Span) -> &Slot {
        let (used, granules) = (self.used.load(Relaxed), bits_of(span));
        let way = SHARED.min(used.trailing_ones() as usize);
        let others = if used & 1 << way == 0 { 0 } else { self.granules[way].load(Relaxed) };
        self.granules[way].store(others | granules, Relaxed);
        self.used.store(used | 1 << way, Release);
        self.point(granules, way);
        &self.ways[way]
    }

    /// Follows the removal of an entry from `way`.
    #[inline]
    pub(super) fn close_way(&self, way: usize, span: Span) {
        if self.ways[way].get() == Word::EMPTY {
            self.used.store(self.used.load(Relaxed) & !(1 << way), Release);
        }
        let lost = bits_of(span);
        for other in self.ways_at(lost) {
            self.point(self.granules[other].load(Relaxed) & lost, other);
        }
    }

    /// Makes `way` the hint from the first of `granules` to the last.
    #[inline]
    fn point(&self, granules: u16, way: usize) {
        if way == SHARED {
            return;
        }
        let from_first = u64::MAX.wrapping_shl(4 * granules.trailing_zeros());
        let run = from_first & u64::MAX.wrapping_shr(4 * granules.leading_zeros());
        let everywhere = way as u64 * 0x1111_1111_1111_1111;
        self.hints.store(self.hints.load(Relaxed) & !run | everywhere & run, Relaxed);
    }
}

#[inline]
fn bits_of(span: Span) -> u16 {
    ((2_u32 << (span.last % COUNT)) - (1 << (span.first % COUNT))) as u16
}
