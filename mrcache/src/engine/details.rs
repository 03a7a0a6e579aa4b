//! The parts of an entry that the lock-free protocols do not look at.

use crate::engine::store::Store;
use crate::index::entry::Entry;
use crate::watch::Origin;
use crate::{Request, Uncached};
use monitor_core::AddrRange;
use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// A registrar's key, or a pointer to it.
pub(crate) struct KeyCell(pub(crate) UnsafeCell<MaybeUninit<[usize; 2]>>);

impl Default for KeyCell {
    fn default() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }
}

/// The key, and the way to the rest, which is kept apart so that entries lie close together.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Details {
    /// Written by the miss that makes the entry, before anyone else can hold it or find it live.
    pub(crate) key: KeyCell,
    /// Set before the entry is first used, and then the same in every life.
    pub(crate) rest: AtomicPtr<Rest>,
}

// Compiled into C programs by `mrcache.h`.
const _: () = assert!(std::mem::offset_of!(Entry, details.key) == size_of::<u64>());

// SAFETY: the key has the one writer that its comment names, and is `Send + Sync`.
unsafe impl Sync for Details {}

impl Deref for Details {
    type Target = Rest;

    fn deref(&self) -> &Rest {
        // SAFETY: `Ledger::new_entry` set it before anyone got the entry, and it lives for ever.
        unsafe { &*self.rest.load(Relaxed) }
    }
}

#[derive(Default)]
pub(crate) struct Rest {
    // Written like the key.
    pub(crate) origin: Cell<Origin>,
    pub(crate) uncached: Cell<Option<Uncached>>,

    /// The same in every life, so that it can be read after the entry has been released.
    pub(crate) store: AtomicPtr<Store>,

    // Used only under the store's lock.
    /// The smallest range around the bytes that were asked for.
    pub(crate) asked: Cell<AddrRange>,
    /// Bytes that misses have asked for here, and that no merge has spent yet.
    pub(crate) credit: Cell<usize>,
    /// The last survey, of the table or of the threads' slots, that met the entry.
    pub(crate) surveyed: Cell<u64>,
    /// Its neighbours in the ring of entries that are in the table.
    pub(crate) neighbours: Cell<Option<(&'static Entry, &'static Entry)>>,
    /// Whether it counts against the limits, and its registrar has yet to hear of its retirement.
    pub(crate) kept: Cell<bool>,
    /// Whether its bytes are left out of the limit. See `Wish::is_exempt`.
    pub(crate) exempt: Cell<bool>,
    /// Whether it is known to have been hit since the ring's hand last passed.
    pub(crate) used: Cell<bool>,
}

// SAFETY: each group of cells has the one writer that its comment names.
unsafe impl Sync for Rest {}

impl Entry {
    /// What the registrar was asked for. The caller holds the entry, or is reclaiming it.
    #[inline]
    pub(crate) fn request(&self) -> Request {
        Request::new(self.range(), self.state().access()).with_origin(self.details.origin.get())
    }

    /// The entry's store, unless the entry was inherited through a fork.
    pub(crate) fn store(&self) -> Option<&'static Store> {
        // SAFETY: null, or a store, which is never freed.
        unsafe { self.details.store.load(Relaxed).as_ref() }.filter(|store| store.is_ours())
    }
}
