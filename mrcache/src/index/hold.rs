//! Holding an entry without writing to a shared cache line.
//!
//! A holder stores the entry in a slot of its own, passes a light barrier, and reads the entry's
//! state. A reclaimer changes the state, passes a heavy barrier, and reads every slot. The two
//! barriers act as a pair of fences, so at least one side sees the other: either the holder
//! finds the entry retired and lets go, or the reclaimer finds it held and leaves it parked.
//! Releasing mirrors this: either the reclaimer sees the slot clear, or the releaser sees the
//! entry parked and queues it again.

use crate::base::barrier;
use crate::base::list::{Linked, address};
use crate::base::sync::{AtomicBool, AtomicPtr, AtomicUsize, RECENT, SLOTS};
use crate::index::entry::{Duty, Entry};
use std::hint::cold_path;
use std::num::NonZeroUsize;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{array, iter};

/// What one thread writes when it hits in one cache. Another thread inherits it, handles and all.
#[repr(C, align(128))]
pub(crate) struct Block {
    /// Only the owner fills a slot. Any thread may clear one.
    slots: [AtomicPtr<Entry>; SLOTS],
    /// One more slot, so that a miss keeps out of the turn of the hits.
    for_miss: AtomicPtr<Entry>,
    hits: AtomicUsize,
    /// The entries of the latest hits, by their number.
    recent: [AtomicPtr<Entry>; RECENT],
    /// How many hits eviction has learnt of.
    reported: AtomicUsize,
    owned: AtomicBool,
    next: AtomicPtr<Block>,
}

impl Default for Block {
    fn default() -> Self {
        Self {
            for_miss: AtomicPtr::default(),
            hits: 0.into(),
            slots: array::from_fn(|_| AtomicPtr::default()),
            recent: array::from_fn(|_| AtomicPtr::default()),
            reported: 0.into(),
            owned: true.into(),
            next: AtomicPtr::default(),
        }
    }
}

impl Linked for Block {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.next
    }
}

impl Block {
    /// Notes the entry of the next hit, and returns that hit's number. The number picks the slot,
    /// so that handles which are released in order never collide.
    ///
    /// No address here depends on the entry, so the next hit need not wait for its cache miss.
    #[inline]
    pub(crate) fn expect(&self, entry: &'static Entry) -> usize {
        let turn = self.hits.load(Relaxed);
        self.recent[turn % RECENT].store(address(entry), Release);
        turn
    }

    /// Publishes `entry` in the first free one of the next `tries` slots. The caller must then
    /// check the entry.
    #[inline]
    pub(crate) fn hold(
        &'static self,
        turn: usize,
        entry: &'static Entry,
        tries: usize,
    ) -> Option<Hold> {
        let mut slots = (0..tries).map(|skip| &self.slots[turn.wrapping_add(skip) % SLOTS]);
        // Acquire and Release pass the last holder's release on to the reclaimer.
        let slot = slots.find(|slot| slot.load(Acquire).is_null())?;
        slot.store(address(entry), Release);
        barrier::light(); // The slot is visible before the state is read.
        NonZeroUsize::new(address(slot) as usize).map(Hold)
    }

    /// Counts the hit that was expected.
    #[inline]
    pub(crate) fn count_hit(&self) {
        self.hits.store(self.hits.load(Relaxed).wrapping_add(1), Release);
    }

    pub(crate) fn disown(&self) {
        self.owned.store(false, Release);
    }
}

/// The blocks of one cache: as many as it ever had threads at once.
#[derive(Default)]
pub(crate) struct Blocks {
    newest: AtomicPtr<Block>,
}

impl Blocks {
    /// Takes over a block that a thread has left.
    pub(crate) fn adopt(&self) -> Option<&'static Block> {
        self.iter().find(|block| !block.owned.load(Relaxed) && !block.owned.swap(true, Acquire))
    }

    /// Adds the calling thread's new block. It has the store's lock.
    pub(crate) fn add(&self, block: &'static Block) {
        block.set_next(self.iter().next());
        self.newest.store(address(block), Release);
    }

    fn iter(&self) -> impl Iterator<Item = &'static Block> {
        // SAFETY: null, or stored by `add`.
        iter::successors(unsafe { self.newest.load(Acquire).as_ref() }, |block| block.next())
    }

    /// The entries in slots. Only a hint, unless it follows a heavy barrier.
    pub(crate) fn held(&self) -> impl Iterator<Item = &'static Entry> {
        let slots = self.iter().flat_map(|block| block.slots.iter().chain([&block.for_miss]));
        // SAFETY: null, or an entry, and those live for ever.
        slots.filter_map(|slot| unsafe { slot.load(Acquire).as_ref() })
    }

    /// Visits the entries of each thread's latest hits since the last call. The caller has the
    /// store's lock.
    pub(crate) fn report_hits(&self, mut visit: impl FnMut(&'static Entry)) {
        for block in self.iter() {
            let (hits, reported) = (block.hits.load(Acquire), block.reported.load(Relaxed));
            for hit in reported.max(hits.saturating_sub(RECENT))..hits {
                // SAFETY: null, or an entry, and those live for ever.
                unsafe { block.recent[hit % RECENT].load(Acquire).as_ref() }.map(&mut visit);
            }
            if hits != reported {
                block.reported.store(hits, Relaxed);
            }
        }
    }

    /// All the hits that the blocks have ever counted.
    pub(crate) fn hits(&self) -> u64 {
        self.iter().map(|block| block.hits.load(Relaxed) as u64).sum()
    }
}

/// The address of a slot, or that of an entry with a tag. It must be released exactly once.
#[derive(Clone, Copy)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Hold(pub(crate) NonZeroUsize);

/// The entry is held by its count.
const COUNTED: usize = 1;
/// Its slot has just been cleared, and the rest of the release is still to do.
const CLEARED: usize = 2;
const TAGS: usize = COUNTED | CLEARED;

impl Hold {
    /// Stands for a count that the caller has added.
    #[inline]
    pub(crate) fn counted(entry: &'static Entry) -> Self {
        Self::tagged(entry, COUNTED)
    }

    /// Makes the caller's placeholder live, unless an event has hit it. If the thread has a slot
    /// free, the hold moves there, which spares its release an atomic exchange.
    #[inline]
    pub(crate) fn go_live(entry: &'static Entry, block: Option<&'static Block>) -> Option<Self> {
        let Some(slot) =
            block.map(|block| &block.for_miss).filter(|slot| slot.load(Acquire).is_null())
        else {
            return entry.go_live(false).then(|| Self::counted(entry));
        };
        slot.store(address(entry), Release);
        if entry.go_live(true) {
            return Some(Self(NonNull::from(slot).expose_provenance()));
        }
        slot.store(null_mut(), Release);
        None
    }

    #[inline]
    fn tagged(entry: &'static Entry, tag: usize) -> Self {
        Self(NonNull::from(entry).expose_provenance() | tag)
    }

    #[inline]
    fn slot(self) -> Option<&'static AtomicPtr<Entry>> {
        // SAFETY: without a tag, the word is the address of a slot, which lives for ever.
        (self.0.get() & TAGS == 0).then(|| unsafe { &*(self.0.get() as *const AtomicPtr<Entry>) })
    }

    #[inline]
    pub(crate) fn entry(self) -> &'static Entry {
        let untagged = || (self.0.get() & !TAGS) as *mut Entry;
        // SAFETY: the slot keeps its entry until the hold is released, and entries live for ever.
        unsafe { &*self.slot().map_or_else(untagged, |slot| slot.load(Relaxed)) }
    }

    pub(crate) fn duplicate(self) -> Self {
        self.entry().hold_again();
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
        slot.store(null_mut(), Release);
        barrier::light(); // The empty slot is visible before the state is read.
        (!entry.state().is_quick()).then(|| Self::tagged(entry, CLEARED))
    }

    #[inline]
    pub(crate) fn release(self) -> Option<(&'static Entry, Duty)> {
        let rest = self.release_quickly()?;
        let entry = rest.entry();
        if rest.0.get() & COUNTED != 0 {
            return Some((entry, entry.release_count()?));
        }
        barrier::careful(); // The releaser's, without `membarrier`.
        Some((entry, entry.queue_again()?))
    }
}
