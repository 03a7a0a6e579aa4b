//! The words that point from one part of the table to the next.
//! Used on the event path: nothing here allocates, locks, waits or panics.
#![expect(unsafe_code, reason = "a word is a tagged pointer")]

use crate::base::sync::{AtomicUsize, GRANULE_BITS, LEAF_BITS};
use crate::index::entry::Entry;
use std::hint::select_unpredictable;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The bits that say what a word points to.
pub(super) enum Tag {
    Branch = 1,
    Leaf = 2,
    Entry = 4,
    Joint = 8,
    Fan = 16,
    Hints = 32,
}

/// Something that a word can point to.
///
/// # Safety
/// No other type has the same tag, and the type is aligned to 64 bytes or more.
pub(super) unsafe trait Target: Sync + 'static {
    const TAG: Tag;
}

// SAFETY: the tag has its name, and it is aligned to 64 bytes.
unsafe impl Target for Entry {
    const TAG: Tag = Tag::Entry;
}

/// A tagged pointer to something that is never unmapped, or zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Word(usize);

impl Word {
    pub(super) const EMPTY: Self = Self(0);

    #[inline]
    pub(super) fn of<T: Target>(target: &'static T) -> Self {
        Self(ptr::from_ref(target) as usize + T::TAG as usize)
    }

    /// What the word points to, if that is a `T`.
    #[inline(always)]
    pub(super) fn to<T: Target>(self) -> Option<&'static T> {
        let tag = T::TAG as usize;
        // SAFETY: only a word that was made of a `&'static T` has this bit.
        (self.0 & tag != 0).then(|| unsafe {
            std::hint::assert_unchecked(self.0 - tag != 0);
            &*((self.0 - tag) as *const T)
        })
    }
}

/// A place for a word.
#[derive(Default)]
pub(super) struct Bucket(AtomicUsize);

impl Bucket {
    #[inline(always)]
    pub(super) fn get(&self) -> Word {
        Word(self.0.load(Acquire))
    }

    #[inline]
    pub(super) fn set(&self, word: Word) {
        self.0.store(word.0, Release);
    }
}

/// Two hints for the bytes of a branch's bucket: one below a split, and one from there on.
///
/// Each word is shifted up, and the first has the split in the bits that this frees. So a hit reads
/// one cache line. Linux maps nothing so high unasked that it would not fit.
#[derive(Default)]
#[repr(C)]
pub(super) struct Pair {
    below: AtomicUsize,
    above: AtomicUsize,
}

const BUCKET_BITS: u32 = GRANULE_BITS + LEAF_BITS;
const _: () = assert!(BUCKET_BITS <= u16::BITS);

impl Pair {
    #[inline(always)]
    pub(super) fn at(&self, addr: usize) -> Word {
        let (below, above) = (self.below.load(Acquire), self.above.load(Acquire));
        let is_below = ((addr % (1 << BUCKET_BITS)) as u16) < below as u16;
        Word(select_unpredictable(is_below, below, above) >> u16::BITS)
    }

    /// The first is empty if there is no split, and the second only if both are.
    #[inline(always)]
    pub(super) fn words(&self) -> [Word; 2] {
        [&self.below, &self.above].map(|word| Word(word.load(Acquire) >> u16::BITS))
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.above.load(Acquire) == 0
    }

    #[inline]
    pub(super) fn set(&self, below: Word, split: u16, above: Word) {
        let below = if split == 0 { 0 } else { shifted(below) | usize::from(split) };
        self.below.store(below, Release);
        self.replace_lone(above);
    }

    /// For a pair that has no split.
    #[inline(always)]
    pub(super) fn replace_lone(&self, word: Word) {
        self.above.store(shifted(word), Release);
    }
}

#[inline(always)]
fn shifted(word: Word) -> usize {
    word.0.checked_mul(1 << u16::BITS).unwrap_or(0)
}
