//! The parts of the table, and the words that point to them. Used on the event path: nothing
//! here allocates, locks, waits or panics.

use super::leaf::Leaf;
use crate::base::list::{Linked, address};
use crate::base::sync::{AtomicPtr, AtomicUsize, BRANCH_BITS, GRANULE_BITS, LEAF_BITS, ROOT_BITS};
use crate::index::entry::Entry;
use monitor_core::AddrRange;
use std::iter;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(super) type Root = Node<{ 1 << ROOT_BITS }, { BRANCH_BITS + LEAF_BITS }>;
pub(super) type Branch = Node<{ 1 << BRANCH_BITS }, LEAF_BITS>;

/// Addresses this far apart share their slots.
const REACH: usize = 1 << (ROOT_BITS + BRANCH_BITS + LEAF_BITS + GRANULE_BITS);

const BRANCH: usize = 1;
const LEAF: usize = 2;
const ENTRY: usize = 4;
const LINK: usize = 8;

/// A tagged pointer to something that is never unmapped, or zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Word(usize);

impl Word {
    pub(super) const EMPTY: Self = Self(0);

    pub(super) fn of_branch(branch: &'static Branch) -> Self {
        Self(address(branch) as usize + BRANCH)
    }

    pub(super) fn of_leaf(leaf: &'static Leaf) -> Self {
        Self(address(leaf) as usize + LEAF)
    }

    pub(super) fn of_entry(entry: &'static Entry) -> Self {
        Self(address(entry) as usize + ENTRY)
    }

    pub(super) fn of_link(link: &'static Link) -> Self {
        Self(address(link) as usize + LINK)
    }

    #[inline]
    pub(super) fn branch(self) -> Option<&'static Branch> {
        self.untag(BRANCH)
    }

    #[inline]
    pub(super) fn leaf(self) -> Option<&'static Leaf> {
        self.untag(LEAF)
    }

    #[inline]
    pub(super) fn entry(self) -> Option<&'static Entry> {
        self.untag(ENTRY)
    }

    #[inline]
    pub(super) fn link(self) -> Option<&'static Link> {
        self.untag(LINK)
    }

    /// Calls `visit` on each entry of the chain that starts here, and returns its last word.
    #[inline(always)]
    pub(super) fn follow(self, mut visit: impl FnMut(&'static Entry)) -> Word {
        let mut word = self;
        while let Some(link) = word.link() {
            link.entry.get().entry().map(&mut visit);
            word = link.rest.get();
        }
        word.entry().map(visit);
        word
    }

    #[inline]
    fn untag<T>(self, tag: usize) -> Option<&'static T> {
        // SAFETY: each caller pairs the tag with the type of the `&'static` that it was added to.
        // All four types are aligned beyond the tags.
        (self.0 & tag != 0).then(|| unsafe {
            std::hint::assert_unchecked(self.0 - tag != 0);
            &*((self.0 - tag) as *const T)
        })
    }
}

#[derive(Default)]
pub(super) struct Slot(AtomicUsize);

impl Slot {
    #[inline]
    pub(super) fn get(&self) -> Word {
        Word(self.0.load(Acquire))
    }

    #[inline]
    pub(super) fn set(&self, word: Word) {
        self.0.store(word.0, Release);
    }

    /// The place of the last word of the chain that starts here. Only for the writer.
    #[inline]
    pub(super) fn end(&self) -> &Self {
        let mut slot = self;
        while let Some(link) = slot.get().link() {
            slot = &link.rest;
        }
        slot
    }
}

#[derive(Default)]
#[repr(align(16))]
pub(super) struct Link {
    pub(super) entry: Slot,
    pub(super) rest: Slot,
    spare: AtomicPtr<Link>,
}

impl Linked for Link {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.spare
    }
}

/// `N` slots that each stand for `1 << SHIFT` granules.
#[repr(C, align(16))]
pub(super) struct Node<const N: usize, const SHIFT: u32> {
    slots: [Slot; N],
    /// How many slots are not empty. Only the writer uses it.
    used: AtomicUsize,
    spare: AtomicPtr<Self>,
}

impl<const N: usize, const SHIFT: u32> Default for Node<N, SHIFT> {
    fn default() -> Self {
        Self {
            slots: std::array::from_fn(|_| Slot::default()),
            used: 0.into(),
            spare: AtomicPtr::default(),
        }
    }
}

impl<const N: usize, const SHIFT: u32> Linked for Node<N, SHIFT> {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.spare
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

/// A run of granules, both ends included.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) first: usize,
    pub(super) last: usize,
}

impl Span {
    /// `range` is not empty. One that could meet a slot of the root twice is in every slot once.
    #[inline]
    pub(super) fn of(range: AddrRange) -> Self {
        let (start, end) = if range.len() <= REACH - (REACH >> ROOT_BITS) {
            (range.start(), range.end())
        } else {
            (0, REACH)
        };
        Self { first: start >> GRANULE_BITS, last: (end - 1) >> GRANULE_BITS }
    }
}
