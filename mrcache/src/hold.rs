//! Holding an entry without writing to a shared cache line.
//!
//! A holder stores the entry in a slot of its own, passes a light barrier, and reads the entry's
//! state. A reclaimer changes the state, passes a heavy barrier, and reads every slot. The two
//! barriers act as a pair of fences, so at least one side sees the other: either the holder
//! finds the entry retired and lets go, or the reclaimer finds it held and leaves it parked.
//! Releasing mirrors this: either the reclaimer sees the slot clear, or the releaser sees the
//! entry parked and queues it again.

use crate::barrier;
use crate::entry::{Duty, Entry};
use crate::list::{Linked, address};
use crate::sync::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, MARKS, SLOTS, THREADS};
use std::array;
use std::num::NonZeroUsize;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// What one thread writes when it hits in one cache. The next thread inherits it, handles and all.
#[repr(C, align(128))]
pub(crate) struct Block {
    /// The slot to try first.
    cursor: AtomicUsize,
    hits: AtomicU64,
    /// Only the owner fills a slot. Any thread may clear one.
    slots: [AtomicPtr<Entry>; SLOTS],
    /// Which entries the thread has used lately. Eviction clears them.
    marks: [AtomicU8; MARKS],
    spare: AtomicPtr<Block>,
}

impl Default for Block {
    fn default() -> Self {
        Self {
            cursor: 0.into(),
            hits: 0.into(),
            slots: array::from_fn(|_| AtomicPtr::default()),
            marks: array::from_fn(|_| 0.into()),
            spare: AtomicPtr::default(),
        }
    }
}

impl Linked for Block {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.spare
    }
}

impl Block {
    /// Publishes `entry` in the slot under the cursor, if that is free. The caller must then
    /// recheck the entry.
    #[inline]
    pub(crate) fn hold(&'static self, entry: &'static Entry) -> Option<Hold> {
        let slot = &self.slots[self.cursor.load(Relaxed) % SLOTS];
        // Acquire and Release pass the last holder's release on to the reclaimer.
        if !slot.load(Acquire).is_null() {
            return None;
        }
        slot.store(address(entry), Release);
        barrier::light(); // The slot is visible before the state is read.
        NonZeroUsize::new(address(slot) as usize).map(Hold)
    }

    /// Moves the cursor to a free slot, if there is one.
    pub(crate) fn seek_free_slot(&self) {
        let cursor = self.cursor.load(Relaxed);
        if let Some(free) =
            (cursor..cursor + SLOTS).find(|at| self.slots[at % SLOTS].load(Relaxed).is_null())
        {
            self.cursor.store(free % SLOTS, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn count_hit(&self, entry: &Entry) {
        self.hits.store(self.hits.load(Relaxed) + 1, Relaxed);
        self.marks[entry.serial() % MARKS].store(1, Relaxed);
    }
}

/// The blocks of one cache, by thread index.
pub(crate) struct Blocks {
    /// No block has this index or a higher one.
    bound: AtomicUsize,
    blocks: [AtomicPtr<Block>; THREADS],
}

impl Default for Blocks {
    fn default() -> Self {
        Self { bound: 0.into(), blocks: array::from_fn(|_| AtomicPtr::default()) }
    }
}

impl Blocks {
    #[inline]
    pub(crate) fn get(&self, thread: usize) -> Option<&'static Block> {
        // SAFETY: null, or stored by `add`.
        unsafe { self.blocks[thread % THREADS].load(Acquire).as_ref() }
    }

    /// Called by the thread itself, under the store's lock.
    pub(crate) fn add(&self, thread: usize, block: &'static Block) {
        self.blocks[thread].store(address(block), Release);
        self.bound.store(self.bound.load(Relaxed).max(thread + 1), Release);
    }

    fn iter(&self) -> impl Iterator<Item = &'static Block> {
        (0..self.bound.load(Acquire)).filter_map(|thread| self.get(thread))
    }

    /// The entries in slots. Only a hint, unless it follows a heavy barrier.
    pub(crate) fn held(&self) -> impl Iterator<Item = *mut Entry> {
        let slots = self.iter().flat_map(|block| &block.slots);
        slots.map(|slot| slot.load(Acquire)).filter(|entry| !entry.is_null())
    }

    /// Whether any thread has used the entry since the last call.
    pub(crate) fn take_mark(&self, entry: &Entry) -> bool {
        let marks = self.iter().map(|block| &block.marks[entry.serial() % MARKS]);
        marks.filter(|mark| mark.load(Relaxed) != 0).map(|mark| mark.store(0, Relaxed)).count() > 0
    }

    /// All the hits that the blocks have ever counted.
    pub(crate) fn hits(&self) -> u64 {
        self.iter().map(|block| block.hits.load(Relaxed)).sum()
    }
}

/// The address of a slot, or, with the low bit set, of an entry that is held by its count.
/// It must be released exactly once.
#[derive(Clone, Copy)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Hold(pub(crate) NonZeroUsize);

impl Hold {
    /// Stands for a count that the caller has added.
    #[inline]
    pub(crate) fn counted(entry: &'static Entry) -> Self {
        Self(NonZeroUsize::MIN | address(entry) as usize)
    }

    #[inline]
    fn slot(self) -> Option<&'static AtomicPtr<Entry>> {
        // SAFETY: without the tag, the word is the address of a slot, which lives for ever.
        (self.0.get() & 1 == 0).then(|| unsafe { &*(self.0.get() as *const AtomicPtr<Entry>) })
    }

    #[inline]
    pub(crate) fn entry(self) -> &'static Entry {
        let entry =
            self.slot().map_or_else(|| (self.0.get() - 1) as *mut Entry, |slot| slot.load(Relaxed));
        // SAFETY: the slot keeps its entry until the hold is released, and entries live for ever.
        unsafe { &*entry }
    }

    pub(crate) fn duplicate(self) -> Self {
        self.entry().hold_again();
        Self::counted(self.entry())
    }

    #[inline]
    pub(crate) fn release(self) -> Option<(&'static Entry, Duty)> {
        let entry = self.entry();
        let duty = match self.slot() {
            Some(slot) => {
                slot.store(null_mut(), Release);
                barrier::light(); // The empty slot is visible before the state is read.
                entry.after_slot()
            }
            None => entry.release_count(),
        };
        duty.map(|duty| (entry, duty))
    }
}
