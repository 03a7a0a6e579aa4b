//! The words that point from one part of the table to the next, and the chains that they form.
//! Used on the event path: nothing here allocates, locks, waits or panics.
#![expect(unsafe_code, reason = "a word is a tagged pointer")]

use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::pool::Blank;
use crate::base::sync::AtomicUsize;
use crate::index::entry::Entry;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The bits that say what a word points to.
pub(super) enum Tag {
    Branch = 1,
    Leaf = 2,
    Entry = 4,
    Joint = 8,
    Fan = 16,
}

/// Something that a word can point to.
///
/// # Safety
/// No other type has the same tag, and the type is aligned to 32 bytes or more.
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

    /// Calls `visit` on each entry of the chain that starts here, and returns its last word.
    #[inline(always)]
    pub(super) fn follow(self, mut visit: impl FnMut(&'static Entry)) -> Word {
        let mut word = self;
        while let Some(joint) = word.to::<Joint>() {
            joint.entry.get().to().map(&mut visit);
            word = joint.rest.get();
        }
        word.to().map(visit);
        word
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

    /// The place of the last word of the chain that starts here. Only for the writer.
    #[inline]
    pub(super) fn end(&self) -> &Self {
        let mut bucket = self;
        while let Some(joint) = bucket.get().to::<Joint>() {
            bucket = &joint.rest;
        }
        bucket
    }
}

/// A part of a chain: one entry, and the way to the rest.
#[derive(Default)]
#[repr(align(32))]
pub(super) struct Joint {
    entry: Bucket,
    rest: Bucket,
    spare: Link<Joint>,
}

impl Joint {
    pub(super) fn entry(&self) -> &Bucket {
        &self.entry
    }

    pub(super) fn rest(&self) -> &Bucket {
        &self.rest
    }
}

// SAFETY: the tag has its name, and it is aligned to 32 bytes.
unsafe impl Target for Joint {
    const TAG: Tag = Tag::Joint;
}

// SAFETY: it has only atomics.
unsafe impl Blank for Joint {}

impl Linked for Joint {
    fn link(&self) -> &Link<Self> {
        &self.spare
    }
}
