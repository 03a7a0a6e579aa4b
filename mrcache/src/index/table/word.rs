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
#[derive(Default)]
#[repr(C)]
pub(super) struct Pair {
    /// Zero, or a word. The bits above that have the offset of the last byte below the split.
    below: AtomicUsize,
    above: Bucket,
}

/// The bits that an offset in such a bucket leaves for a word. Linux maps nothing higher unasked.
const WORD_BITS: u32 = usize::BITS - GRANULE_BITS - LEAF_BITS;
const WORD_MASK: usize = (1 << WORD_BITS) - 1;

impl Pair {
    #[inline(always)]
    pub(super) fn at(&self, addr: usize) -> Word {
        let (below, above) = (self.below.load(Acquire), self.above.get());
        select_unpredictable(addr << WORD_BITS < below, Word(below & WORD_MASK), above)
    }

    /// The first is empty if there is no split, and the second only if both are.
    #[inline(always)]
    pub(super) fn words(&self) -> [Word; 2] {
        [Word(self.below.load(Acquire) & WORD_MASK), self.above.get()]
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.above.get() == Word::EMPTY
    }

    #[inline]
    pub(super) fn set(&self, below: Word, split: usize, above: Word) {
        let last = split.checked_sub(1).filter(|_| below.0 <= WORD_MASK);
        self.below.store(last.map_or(0, |last| last << WORD_BITS | below.0), Release);
        self.above.set(above);
    }

    /// For a pair that has no split.
    #[inline(always)]
    pub(super) fn replace_lone(&self, word: Word) {
        self.above.set(word);
    }
}
