//! The root of the table and its branches. Used on the event path: nothing here allocates, locks,
//! waits or panics.

use super::hints::Hints;
use super::span::Span;
use super::word::{Slot, Tag, Target, Word};
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::pool::Blank;
use crate::base::sync::{AtomicUsize, BRANCH_BITS, LEAF_BITS, ROOT_BITS};
use std::iter;
use std::sync::atomic::Ordering::Relaxed;

pub(super) type Root = Node<{ 1 << ROOT_BITS }, { BRANCH_BITS + LEAF_BITS }>;
type Inner = Node<{ 1 << BRANCH_BITS }, LEAF_BITS>;

/// What lies under one slot of the root.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Branch {
    hints: Hints,
    node: Inner,
    spare: Link<Self>,
}

impl Branch {
    #[inline(always)]
    pub(super) fn hints(&self) -> &Hints {
        &self.hints
    }

    #[inline(always)]
    pub(super) fn node(&self) -> &Inner {
        &self.node
    }

    /// Gives an empty slot its first entry, or empties a slot that has just one. A long entry does
    /// that to hundreds of slots, so it is kept to three stores.
    #[inline(always)]
    pub(super) fn set_alone(&self, slot: &Slot, granule: usize, word: Word) {
        slot.set(word);
        self.hints.replace_whole(granule, word);
        let change = if word == Word::EMPTY { -1 } else { 1 };
        self.node.used.store(self.node.used.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }
}

#[expect(unsafe_code)]
// SAFETY: the tag has its name, and it is aligned to 64 bytes.
unsafe impl Target for Branch {
    const TAG: Tag = Tag::Branch;
}

#[expect(unsafe_code)]
// SAFETY: it has only atomics.
unsafe impl Blank for Branch {}

impl Linked for Branch {
    fn link(&self) -> &Link<Self> {
        &self.spare
    }
}

/// `N` slots that each stand for `1 << SHIFT` granules.
#[repr(C)]
pub(super) struct Node<const N: usize, const SHIFT: u32> {
    slots: [Slot; N],
    /// How many slots are not empty. Only the writer uses it.
    used: AtomicUsize,
}

impl<const N: usize, const SHIFT: u32> Default for Node<N, SHIFT> {
    fn default() -> Self {
        Self { slots: std::array::from_fn(|_| Slot::default()), used: 0.into() }
    }
}

impl<const N: usize, const SHIFT: u32> Node<N, SHIFT> {
    #[inline]
    fn slot(&self, granule: usize) -> &Slot {
        &self.slots[granule >> SHIFT & (N - 1)]
    }

    #[inline]
    pub(super) fn at(&self, granule: usize) -> Word {
        self.slot(granule).get()
    }

    /// Each slot that the span touches, and the part of the span in it.
    #[inline]
    pub(super) fn parts(&self, span: Span) -> impl Iterator<Item = (&Slot, Span)> {
        let mut first = span.first;
        iter::from_fn(move || {
            let part = Span { first, last: span.last.min(first | ((1 << SHIFT) - 1)) };
            (first <= span.last).then(|| {
                first = part.last + 1;
                (self.slot(part.first), part)
            })
        })
    }

    /// Whether one of its [`parts`](Self::parts) is a whole slot.
    #[inline]
    pub(super) fn is_filled_by(&self, part: Span) -> bool {
        part.last - part.first == (1 << SHIFT) - 1
    }

    pub(super) fn is_empty(&self) -> bool {
        self.used.load(Relaxed) == 0
    }

    /// Makes a change to one of its slots.
    #[inline]
    pub(super) fn change<T>(&self, slot: &Slot, change: impl FnOnce() -> T) -> T {
        let is_used = || usize::from(slot.get() != Word::EMPTY);
        let (others, result) = (self.used.load(Relaxed) - is_used(), change());
        self.used.store(others + is_used(), Relaxed);
        result
    }
}
