//! A short row of buckets, for where one hint or one chain is not enough. Used on the event path:
//! nothing here allocates, locks, waits or panics.
#![expect(unsafe_code, reason = "a word can point to it, and it is made of zeroes")]

use super::word::{Bucket, Tag, Target, Word};
use crate::base::arena::Blank;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::sync::LEAF_BITS;

/// As many as a bucket of a branch has granules.
pub(super) const WAYS: usize = 1 << LEAF_BITS;

#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Fan {
    ways: [Bucket; WAYS],
    spare: Link<Self>,
}

impl Fan {
    /// The numbers wrap around.
    #[inline(always)]
    pub(super) fn way(&self, number: usize) -> &Bucket {
        &self.ways[number % WAYS]
    }

    pub(super) fn words(&self) -> impl Iterator<Item = Word> {
        self.ways.iter().map(Bucket::get)
    }
}

// SAFETY: the tag has its name, and it is aligned to 64 bytes.
unsafe impl Target for Fan {
    const TAG: Tag = Tag::Fan;
}

// SAFETY: it has only atomics.
unsafe impl Blank for Fan {}

impl Linked for Fan {
    fn link(&self) -> &Link<Self> {
        &self.spare
    }
}
