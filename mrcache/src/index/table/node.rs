//! The root of the table and its branches. Used on the event path: nothing here allocates, locks,
//! waits or panics.

use super::classes::Classes;
use super::span::Span;
use super::word::{Bucket, Tag, Target, Word};
use crate::base::arena::Blank;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::sync::{AtomicUsize, BRANCH_BITS, LEAF_BITS, ROOT_BITS};
use std::iter;
use std::sync::atomic::Ordering::Relaxed;

pub(super) type Root = Node<{ 1 << ROOT_BITS }, { BRANCH_BITS + LEAF_BITS }>;
type Inner = Node<{ 1 << BRANCH_BITS }, LEAF_BITS>;

/// What lies under one bucket of the root.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Branch {
    classes: Classes,
    node: Inner,
    /// The chain of the entries that fill the whole branch.
    fillers: Bucket,
    /// How many buckets of the node are not empty. Only the writer uses it.
    used: AtomicUsize,
    spare: Link<Self>,
}

impl Branch {
    #[inline(always)]
    pub(super) fn classes(&self) -> &Classes {
        &self.classes
    }

    #[inline(always)]
    pub(super) fn node(&self) -> &Inner {
        &self.node
    }

    #[inline(always)]
    pub(super) fn fillers(&self) -> &Bucket {
        &self.fillers
    }

    /// Follows the filling or the emptying of a bucket of the node.
    #[inline(always)]
    pub(super) fn count_buckets(&self, change: isize) {
        self.used.store(self.used.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.used.load(Relaxed) == 0 && self.fillers.get() == Word::EMPTY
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

/// `N` buckets that each stand for `1 << SHIFT` granules.
#[repr(C)]
pub(super) struct Node<const N: usize, const SHIFT: u32> {
    buckets: [Bucket; N],
}

impl<const N: usize, const SHIFT: u32> Default for Node<N, SHIFT> {
    fn default() -> Self {
        Self { buckets: std::array::from_fn(|_| Bucket::default()) }
    }
}

impl<const N: usize, const SHIFT: u32> Node<N, SHIFT> {
    #[inline]
    fn bucket(&self, granule: usize) -> &Bucket {
        &self.buckets[granule >> SHIFT & (N - 1)]
    }

    #[inline]
    pub(super) fn at(&self, granule: usize) -> Word {
        self.bucket(granule).get()
    }

    /// Each bucket that the span touches, and the part of the span in it.
    #[inline]
    pub(super) fn parts(&self, span: Span) -> impl Iterator<Item = (&Bucket, Span)> {
        let mut first = span.first;
        iter::from_fn(move || {
            let part = Span { first, last: span.last.min(first | ((1 << SHIFT) - 1)) };
            (first <= span.last).then(|| {
                first = part.last + 1;
                (self.bucket(part.first), part)
            })
        })
    }

    /// Whether one of its [`parts`](Self::parts) is a whole bucket.
    #[inline]
    pub(super) fn is_filled_by(&self, part: Span) -> bool {
        part.last - part.first == (1 << SHIFT) - 1
    }
}
