//! An entry: the one cache line of a registration that hits and events read. Used on the event
//! path: nothing here allocates, locks, waits or panics.
//!
//! An entry's memory is reused, and readers find it without a lock. So what it says may be trusted
//! only by a reader that holds the entry and has then seen it live.

use super::seats::Seats;
use super::state::{Life, Sampling, State};
use crate::base::arena::Blank;
use crate::base::key::KeyCell;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::sync::{AtomicU32, AtomicUsize};
use crate::record::Record;
use crate::terms::{Access, AccessSet};
use monitor_core::AddrRange;
use std::hint::cold_path;
use std::sync::atomic::Ordering::Relaxed;

/// Which requests an entry serves, and how hits are to hold it. Only the sampling changes later.
#[derive(Clone, Copy)]
pub(crate) struct Coverage {
    pub(crate) range: AddrRange,
    /// The rights of the requests without a dma-buf that it serves, and their tag.
    pub(crate) served: AccessSet,
    pub(crate) tag: u64,
    /// It serves only requests for all of its bytes.
    pub(crate) is_exact: bool,
    pub(crate) sampling: Sampling,
    /// A hit must ask a monitor, or pass a real fence.
    pub(crate) needs_check: bool,
}

/// An entry that has never been used is in no table, so its state does not matter.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Entry {
    life: Life,
    /// Written by the miss that makes the entry, before anyone else can hold it or find it live.
    key: KeyCell,
    start: AtomicUsize,
    len: AtomicUsize,
    /// In the high half, the rights that it serves with its tag. The low half has the same if it has
    /// no tag and is not exact, and otherwise none, so that a plain hit need look no further.
    served: AtomicU32,
    /// The tag, or `LONG_TAG` if that is less, and `EXACT`.
    tag: AtomicU32,
    /// The rest lies elsewhere, so that entries lie close together.
    record: Link<Record<Entry>>,
    /// Those of its cache, where a canonical handle's thread keeps its counts.
    seats: Link<Seats>,
}

const EXACT: u32 = 1 << 31;
/// Stands for this tag and all higher ones, which only the record tells apart.
const LONG_TAG: u32 = EXACT - 1;

// `mrcache.h` compiles these two places into C programs.
const _: () = {
    use std::mem::offset_of;
    assert!(offset_of!(Entry, life) == 0 && offset_of!(Entry, key) == size_of::<Life>());
};

#[expect(unsafe_code)]
// SAFETY: it has only atomics, and a key that may be anything.
unsafe impl Blank for Entry {}

impl Linked for Entry {
    fn link(&self) -> &Link<Self> {
        &self.record().link
    }
}

impl Entry {
    #[inline]
    pub(crate) fn life(&self) -> &Life {
        &self.life
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        self.life.read()
    }

    #[inline]
    pub(crate) fn key(&self) -> &KeyCell {
        &self.key
    }

    /// The bytes that it serves. While the entry is being reused this is nonsense, but harmless.
    #[inline]
    pub(crate) fn range(&self) -> AddrRange {
        AddrRange::saturating(self.start.load(Relaxed), self.len())
    }

    /// How many those are.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Whether it serves requests that have these rights and this tag, and no dma-buf.
    #[inline(always)]
    pub(crate) fn serves(&self, tag: u64, access: Access) -> bool {
        let has_tag = || match tag < LONG_TAG.into() {
            true => self.tag.load(Relaxed) & !EXACT == tag as u32,
            false => {
                cold_path();
                self.record().tag() == tag
            }
        };
        AccessSet::from_bits(self.served.load(Relaxed) >> u16::BITS).has(access) && has_tag()
    }

    /// Whether it serves a request for so many of its bytes.
    #[inline(always)]
    pub(super) fn serves_length(&self, len: usize) -> bool {
        self.tag.load(Relaxed) & EXACT == 0 || len == self.len()
    }

    /// Whether a hit through a slot may use it for a request that has no dma-buf, with no more ado.
    /// That also shows that the request has some bytes, and that they do not wrap around.
    #[inline(always)]
    pub(super) fn serves_at_once(
        &self,
        start: usize,
        len: usize,
        tag: u64,
        access: Access,
    ) -> bool {
        let is_plain = || AccessSet::from_bits(self.served.load(Relaxed)).has(access);
        let is_served = || {
            if tag == 0 {
                if is_plain() {
                    return true;
                }
                cold_path();
            }
            self.serves(tag, access) && self.serves_length(len)
        };
        // An earlier start makes the offset wrap, to more than any entry's length.
        let room = || self.len().checked_sub(start.wrapping_sub(self.start.load(Relaxed)));
        self.state().allows_quick_hit()
            && is_served()
            && room().is_some_and(|room| len.wrapping_sub(1) < room)
    }

    /// Makes a free entry pending, with the caller as its one counted holder.
    #[inline]
    pub(crate) fn begin(&self, coverage: Coverage) {
        self.start.store(coverage.range.start(), Relaxed);
        self.len.store(coverage.range.len(), Relaxed);
        let served = coverage.served.bits();
        let tag =
            coverage.tag.min(LONG_TAG.into()) as u32 | if coverage.is_exact { EXACT } else { 0 };
        self.served.store(served << u16::BITS | if tag == 0 { served } else { 0 }, Relaxed);
        self.tag.store(tag, Relaxed);
        self.life.begin(coverage.sampling, coverage.needs_check);
    }

    /// Retires a live entry or marks a pending one as raced, if it overlaps `range`. On `true` the entry
    /// has become queued, and the caller must hand it to a reclaimer.
    #[inline]
    pub(crate) fn retire(&self, range: AddrRange) -> bool {
        self.life.retire(|| self.range().overlaps(range))
    }

    /// All that a quick hit does not read. It is the same in every life.
    #[inline]
    pub(crate) fn record(&self) -> &'static Record<Self> {
        #[expect(unsafe_code)]
        // SAFETY: an entry gets its record as it leaves the free list for the first time.
        unsafe {
            self.record.load(Relaxed).unwrap_unchecked()
        }
    }

    #[inline(always)]
    pub(super) fn seats(&self) -> &'static Seats {
        #[expect(unsafe_code)]
        // SAFETY: an entry gets them together with its record.
        unsafe {
            self.seats.load(Relaxed).unwrap_unchecked()
        }
    }

    /// Gives an entry that comes from the free list a record, unless it has one from an earlier life.
    /// After a failure the entry cannot be used, not even to be put on a list.
    #[inline]
    pub(crate) fn ensure_record<E>(
        &self,
        seats: &'static Seats,
        make: impl FnOnce() -> Result<&'static Record<Self>, E>,
    ) -> Result<(), E> {
        if self.record.load(Relaxed).is_none() {
            self.record.store(Some(make()?), Relaxed);
            self.seats.store(Some(seats), Relaxed);
        }
        Ok(())
    }
}
