//! Holding an entry without writing to a shared cache line.
//!
//! A holder stores the entry in a slot of its own, passes a light barrier, and reads the entry's
//! state. A reclaimer changes the state, passes a heavy barrier, and reads the slots. The two
//! barriers act as a pair of fences, so at least one side sees the other: either the holder
//! finds the entry retired or sampled and lets go, or the reclaimer finds it held and leaves it.
//! Releasing mirrors this: either the reclaimer sees the slot clear, or the releaser sees the
//! entry parked and queues it again.
#![expect(unsafe_code, reason = "a hold is a tagged pointer")]

use super::counts::{self, Taken};
use super::entry::Entry;
use super::state::AfterRelease;
use crate::base::arena::Blank;
use crate::base::barrier;
use crate::base::sync::{AtomicUsize, step};
use std::hint::cold_path;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Zero, or the address of a held entry. Only one thread fills a slot, but any may clear it.
/// The slots of [`Counts`](super::counts::Counts) have a number in the low bits.
#[derive(Default)]
#[repr(transparent)]
pub(super) struct Slot(AtomicUsize);

// SAFETY: it is an atomic.
unsafe impl Blank for Slot {}

/// Stands in a slot that must never be filled.
pub(super) const STOP: usize = 1;
/// The bits that the address of an entry leaves free.
pub(super) const LOW_BITS: usize = align_of::<Entry>() - 1;

impl Slot {
    /// Makes a new slot look taken for good.
    pub(super) fn stop(&self) {
        self.0.store(STOP, Relaxed);
    }

    /// Its word, in which the caller puts no address but an entry's.
    #[inline(always)]
    pub(super) fn word(&self) -> &AtomicUsize {
        &self.0
    }

    /// The entry in the slot. That is only a hint, unless it follows a heavy barrier.
    #[inline]
    pub(super) fn entry(&self) -> Option<&'static Entry> {
        Self::split(self.0.load(Acquire)).0
    }

    /// The entry and the number in a word that was read from a slot.
    #[inline]
    pub(super) fn split(word: usize) -> (Option<&'static Entry>, usize) {
        // SAFETY: without those bits the word is null or an entry's address, and entries live for ever.
        (unsafe { ((word & !LOW_BITS) as *const Entry).as_ref() }, word & LOW_BITS)
    }

    /// Publishes `entry` if the slot is free. The caller must then check the entry.
    #[inline(always)]
    pub(super) fn hold(&'static self, entry: &'static Entry) -> Option<Hold> {
        // Acquire and Release pass the last holder's release on to the reclaimer.
        if self.0.load(Acquire) != 0 {
            return None;
        }
        self.0.store(NonNull::from(entry).expose_provenance().get(), Release);
        // The slot must be visible before the state is read.
        step!("holder's barrier", barrier::light());
        Some(Hold(NonNull::from(self).expose_provenance()))
    }
}

/// The address of a slot, or that of an entry with a tag. Unless it is released, the entry leaks.
#[repr(transparent)]
#[must_use]
pub(crate) struct Hold(NonZeroUsize);

/// The entry is held by a count: its own, or one that a thread keeps.
const COUNTED: usize = 1;
/// Its slot has just been cleared, and the rest of the release is still to do.
const CLEARED: usize = 2;
/// It has been taken from the thread's count, perhaps too late.
const UNSURE: usize = 3;
const TAGS: usize = 3;

impl Hold {
    /// Stands for a count that the caller has added, such as the one that a pending entry starts with.
    #[inline]
    pub(crate) fn counted(entry: &'static Entry) -> Self {
        Self::tagged(entry, COUNTED)
    }

    #[inline]
    fn tagged(entry: &'static Entry, tag: usize) -> Self {
        Self(NonNull::from(entry).expose_provenance() | tag)
    }

    /// The hold's one word, which is never zero.
    #[inline]
    pub(crate) fn as_raw(&self) -> usize {
        self.0.get()
    }

    /// # Safety
    /// `raw` is the word of a hold that has not been released, and that is not used any more.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonZeroUsize::new_unchecked(raw) })
    }

    #[inline]
    pub(super) fn slot(&self) -> Option<&'static Slot> {
        // SAFETY: without a tag, the word is the address of a slot, which lives for ever.
        (self.0.get() & TAGS == 0).then(|| unsafe { &*(self.0.get() as *const Slot) })
    }

    #[inline]
    pub(crate) fn entry(&self) -> &'static Entry {
        let address = self.slot().map_or(self.0.get() & !TAGS, |slot| slot.0.load(Relaxed));
        // SAFETY: the slot keeps its entry until the hold is released, and entries live for ever.
        unsafe { &*(address as *const Entry) }
    }

    /// Another hold of the same entry. It is counted, so its word is the same for all of them.
    pub(crate) fn duplicate(&self) -> Self {
        step!("clone's count", self.entry().life().hold_again());
        Self::counted(self.entry())
    }

    /// Most releases end here. Any other leaves a hold for [`release`](Self::release).
    /// `mrcache.h` has the same steps.
    #[inline(always)]
    pub(crate) fn release_quickly(self) -> Option<Self> {
        let entry = self.entry();
        let Some(slot) = self.slot() else {
            cold_path();
            return Some(self);
        };
        slot.0.store(0, Release);
        // The empty slot must be visible before the state is read.
        step!("releaser's barrier", barrier::light());
        (!entry.state().allows_quick_release()).then(|| Self::tagged(entry, CLEARED))
    }

    /// As [`release_quickly`](Self::release_quickly), also for a hold that its thread counts.
    #[inline(always)]
    pub(crate) fn release_own(self) -> Option<Self> {
        let entry = self.entry();
        match self.0.get() & TAGS {
            COUNTED => match counts::take(entry) {
                Taken::No => Some(self),
                Taken::One => None,
                Taken::Last if entry.state().allows_quick_release() => None,
                Taken::Last => Some(Self::tagged(entry, CLEARED)),
                Taken::Unsure => Some(Self::tagged(entry, UNSURE)),
            },
            _ => self.release_quickly(),
        }
    }

    /// Lets go, and says what that leaves to do.
    #[inline(always)]
    pub(crate) fn release(self) -> Option<(&'static Entry, AfterRelease)> {
        let rest = self.release_own()?;
        let entry = rest.entry();
        let next = match rest.0.get() & TAGS {
            COUNTED => entry.life().release_count(),
            UNSURE => Some(AfterRelease::Confirm),
            _ => {
                // Where `membarrier` is denied, the light barrier was not enough.
                step!("releaser's fence", barrier::careful());
                entry.life().queue_again()
            }
        };
        Some((entry, next?))
    }
}
