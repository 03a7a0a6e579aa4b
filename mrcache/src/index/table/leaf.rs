//! The entries that share a branch's bucket. Used on the event path: nothing here
//! allocates, locks, waits or panics.
//!
//! Each takes one *way*, however many pages it has there, so adding it, finding it and removing
//! it are a few steps. When the ways run out, the other entries share a last one.

use super::chain::{Route, follow};
use super::span::Span;
use super::word::{Bucket, Tag, Target, Word};
use crate::base::arena::Blank;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::sync::{AtomicU16, AtomicU32, LEAF_BITS};
use crate::index::entry::Entry;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{array, iter};

/// Of granules, and of the ways that have one entry each.
const COUNT: usize = 1 << LEAF_BITS;
const SHARED: usize = COUNT;

#[repr(C, align(64))]
pub(super) struct Leaf {
    ways: [Bucket; COUNT + 1],
    /// A bit for each way that is not empty.
    used: AtomicU32,
    /// For each way, a bit for each granule of its entries, and perhaps for more.
    granules: [AtomicU16; COUNT + 1],
    spare: Link<Self>,
}

impl Default for Leaf {
    fn default() -> Self {
        Self {
            used: 0.into(),
            granules: array::from_fn(|_| 0.into()),
            ways: array::from_fn(|_| Bucket::default()),
            spare: Link::default(),
        }
    }
}

#[expect(unsafe_code)]
// SAFETY: the tag has its name, and it is aligned to 64 bytes.
unsafe impl Target for Leaf {
    const TAG: Tag = Tag::Leaf;
}

#[expect(unsafe_code)]
// SAFETY: it has only atomics.
unsafe impl Blank for Leaf {}

impl Linked for Leaf {
    fn link(&self) -> &Link<Self> {
        &self.spare
    }
}

impl Leaf {
    /// The ways that may have an entry in `span`, which lies within the leaf.
    #[inline]
    pub(super) fn ways_in(&self, span: Span) -> impl Iterator<Item = (usize, &Bucket)> {
        let (mut rest, granules) = (self.used.load(Acquire), bits_of(span));
        let used = iter::from_fn(move || {
            let way = (rest != 0).then(|| SHARED.min(rest.trailing_zeros() as usize));
            rest &= rest.wrapping_sub(1);
            way
        });
        used.filter(move |way| self.granules[*way].load(Relaxed) & granules != 0)
            .map(|way| (way, &self.ways[way]))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.used.load(Relaxed) == 0
    }

    /// Picks the way for an entry that the writer then adds to its chain.
    #[inline]
    pub(super) fn open_way(&self, span: Span) -> &Bucket {
        let (used, granules) = (self.used.load(Relaxed), bits_of(span));
        let way = SHARED.min(used.trailing_ones() as usize);
        let others = if used & 1 << way == 0 { 0 } else { self.granules[way].load(Relaxed) };
        self.granules[way].store(others | granules, Relaxed);
        self.used.store(used | 1 << way, Release);
        &self.ways[way]
    }

    /// Follows the removal of an entry from `way`.
    #[inline]
    pub(super) fn close_way(&self, way: usize) {
        if self.ways[way].get() == Word::EMPTY {
            self.used.store(self.used.load(Relaxed) & !(1 << way), Release);
        }
    }
}

/// Visits the entries of a branch's bucket that could lie in `part`, along `route`.
#[inline(always)]
pub(super) fn follow_with_leaf(
    chain: Word,
    part: Span,
    route: Route,
    visit: &mut impl FnMut(&'static Entry),
) {
    if let Some(leaf) = follow(chain, route, visit).to::<Leaf>() {
        leaf.ways_in(part).for_each(|(_, way)| _ = follow(way.get(), route, visit));
    }
}

#[inline]
fn bits_of(span: Span) -> u16 {
    ((2_u32 << (span.last % COUNT)) - (1 << (span.first % COUNT))) as u16
}
