//! The limits, and what counts against them.
//!
//! An entry is *charged* from its miss until its deregistration has returned, except while it is
//! known to be held. So whatever is pinned and idle is charged, however slow the registrar is.

use super::replacement::Measure;
use crate::index::Entry;
use crate::record::Charge;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// An entry is large if it takes more than one part in this many of the limit on bytes.
const LARGE: usize = 16;

#[derive(Clone, Copy, Default)]
pub(crate) struct Limits {
    pub(crate) entries: usize,
    pub(crate) bytes: usize,
    /// How many times each byte counts.
    pub(crate) weight: usize,
    /// If `bytes` bounds a sum over several caches, the place of that sum.
    pub(crate) shared: Option<&'static AtomicUsize>,
    /// What may be pinned in all, with the large buffers that are kept beyond `bytes` while they are
    /// in use. It is `None` if `bytes` is a hard bound.
    pub(crate) ceiling: Option<usize>,
}

/// Which entries it would help to unpin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Victims {
    Any,
    /// Those whose bytes count against the limit.
    Bytes,
    Devices,
}

/// How much is to be unpinned.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub(crate) victims: Victims,
    pub(crate) entries: usize,
    pub(crate) bytes: usize,
}

impl Need {
    /// What is left once an entry of `len` bytes has been seen to.
    #[inline]
    pub(crate) fn less(self, len: usize) -> Option<Self> {
        let (entries, bytes) = (self.entries.saturating_sub(1), self.bytes.saturating_sub(len));
        (entries > 0 || bytes > 0).then_some(Self { entries, bytes, ..self })
    }
}

#[derive(Default)]
pub(crate) struct Budget {
    limits: Limits,
    entries: usize,
    /// The costs of the charged entries in host memory, and of those on devices.
    costs: [usize; 2],
    /// Those of the charged entries that are kept beyond the limit, which no other sum includes.
    cost_beyond: usize,
    /// The limit on bytes, less what those entries have taken of the ceiling.
    room: usize,
}

impl Budget {
    pub(super) fn new(limits: Limits) -> Self {
        let mut budget = Self { limits, ..Self::default() };
        budget.update_room();
        budget
    }

    /// Keeps no more than `entries` from now on.
    pub(crate) fn lower_entries(&mut self, entries: usize) {
        self.limits.entries = self.limits.entries.min(entries);
    }

    /// What `len` bytes count for. The shared limit is there for the host's memory and the lock
    /// limit, so it leaves out device memory that `is_exempt` from both.
    #[inline]
    pub(crate) fn cost_of(&self, len: usize, is_exempt: bool) -> usize {
        if is_exempt && self.limits.shared.is_some() {
            0
        } else {
            len.saturating_mul(self.limits.weight)
        }
    }

    /// How many bytes have this cost.
    pub(crate) fn bytes_for(&self, cost: usize) -> usize {
        cost.div_ceil(self.limits.weight.max(1))
    }

    /// Whether such an entry can be kept while it is idle, if all others make way for it.
    #[inline]
    pub(crate) fn could_keep(&self, cost: usize) -> bool {
        self.limits.entries > 0 && cost <= self.limits.bytes
    }

    /// Whether an entry with this cost, for which there is no room, is kept beyond the limit while it
    /// is in use. It must be large, and if the limit could hold it, it must have come back since it
    /// was evicted. So a few large buffers stay, and a stream of them does not.
    pub(super) fn keeps_beyond_limit(&self, cost: usize, has_come_back: bool) -> bool {
        // Room that other caches have taken is asked back from them instead.
        let is_worth_it = || has_come_back && self.fits_ceiling(cost) && !self.is_crowded_out(cost);
        self.is_large(cost) && (cost > self.limits.bytes || is_worth_it())
    }

    /// Whether an entry that the limit could never hold may be widened from one cost to another.
    pub(super) fn may_widen_beyond_limit(&self, own: usize, widened: usize) -> bool {
        self.is_large(own) && own > self.limits.bytes && Some(widened) <= self.limits.ceiling
    }

    /// Whether the limit on bytes is not a hard bound, and this is a large part of it.
    #[inline]
    pub(crate) fn is_large(&self, cost: usize) -> bool {
        cost > self.limits.bytes / LARGE && self.limits.ceiling.is_some() && !self.keeps_nothing()
    }

    pub(super) fn fits_ceiling(&self, cost: usize) -> bool {
        Some(self.total().saturating_add(self.cost_beyond).saturating_add(cost))
            <= self.limits.ceiling
    }

    fn update_room(&mut self) {
        let left = |ceiling: usize| ceiling.saturating_sub(self.cost_beyond);
        self.room = self.limits.ceiling.map_or(usize::MAX, left).min(self.limits.bytes);
    }

    /// Whether no entry at all is kept while it is idle.
    pub(super) fn keeps_nothing(&self) -> bool {
        self.limits.entries == 0 || self.limits.bytes == 0
    }

    /// What must go before so many more entries, with such a cost, are within the limits.
    #[inline]
    pub(crate) fn lack(&self, entries: usize, cost: usize) -> Option<Victims> {
        // An entry that costs no bytes need not wait for room that others lack.
        if self.excess(cost) > 0 && (cost > 0 || entries == 0) {
            return Some(Victims::Bytes);
        }
        (self.entries + entries > self.limits.entries).then_some(Victims::Any)
    }

    /// As [`lack`](Self::lack) for no more entries, if other caches and these entries are left out.
    pub(super) fn own_lack(
        &self,
        leaving: impl Iterator<Item = &'static Entry>,
    ) -> Option<Victims> {
        let charges =
            leaving.map(|entry| &entry.record().charge).filter(|charge| charge.is_charged.get());
        let (entries, cost) = charges
            .fold((self.entries, self.own()), |(entries, cost), charge| {
                (entries - 1, cost.wrapping_sub(cost_within(charge)))
            });
        if cost > self.room {
            return Some(Victims::Bytes);
        }
        (entries > self.limits.entries).then_some(Victims::Any)
    }

    /// By how much the limit on bytes would be exceeded with `cost` more.
    #[inline]
    pub(crate) fn excess(&self, cost: usize) -> usize {
        self.total().saturating_add(cost).saturating_sub(self.room)
    }

    /// This cache's part of the shared sum.
    pub(crate) fn share(&self) -> usize {
        self.limits.shared.map_or(0, |_| self.own())
    }

    /// Whether the room for `cost` should come from other caches: they have more of the shared
    /// sum than this one would, or so much that this one cannot make the room.
    #[inline]
    pub(crate) fn is_crowded_out(&self, cost: usize) -> bool {
        let others = self.total().saturating_sub(self.own());
        cost > 0
            && self.excess(cost) > 0
            && (others > self.own().saturating_add(cost)
                || others.saturating_add(cost) > self.limits.bytes)
    }

    /// The costs of the charged entries on devices, or of those in host memory.
    pub(super) fn cost_on(&self, is_on_device: bool) -> usize {
        self.costs[usize::from(is_on_device)]
    }

    /// The limit that is nearer.
    #[inline]
    pub(super) fn measure(&self) -> Measure {
        let product = |one: usize, other: usize| one as u128 * other as u128;
        let by_bytes =
            product(self.total(), self.limits.entries) > product(self.entries, self.limits.bytes);
        if by_bytes { Measure::Bytes } else { Measure::Entries }
    }

    /// Gives an entry that is not charged its cost.
    #[inline]
    pub(super) fn price(&self, entry: &Entry, cost: usize, is_beyond_limit: bool) {
        entry.record().charge.is_beyond_limit.set(is_beyond_limit);
        entry.record().charge.cost.set(cost);
        entry.record().charge.is_on_device.set(entry.record().request.get().is_on_device());
    }

    /// Charges a new entry if there is room for it. Two caches cannot both take the same room.
    #[inline]
    pub(super) fn charge_if_room(&mut self, entry: &Entry) -> bool {
        let cost = cost_within(&entry.record().charge);
        let with_it =
            |sum: usize| sum.checked_add(cost).filter(|it| *it <= self.limits.bytes || cost == 0);
        let has_room = self.lack(1, cost).is_none()
            && self
                .limits
                .shared
                .is_none_or(|sum| sum.fetch_update(Relaxed, Relaxed, with_it).is_ok());
        if has_room {
            self.count(&entry.record().charge, true);
        }
        has_room
    }

    /// Charges an entry, whether or not there is room, or stops charging it.
    #[inline]
    pub(super) fn set_charged(&mut self, entry: &Entry, is_charged: bool) {
        let charge = &entry.record().charge;
        if charge.is_charged.get() != is_charged {
            let change = self.count(charge, is_charged);
            self.limits.shared.inspect(|sum| _ = sum.fetch_add(change, Relaxed));
        }
    }

    /// Changes this cache's own sums, and returns what it has added to its costs.
    #[inline]
    fn count(&mut self, charge: &Charge, is_charged: bool) -> usize {
        let signed = |amount: usize| if is_charged { amount } else { amount.wrapping_neg() };
        if charge.is_beyond_limit.get() {
            self.cost_beyond = self.cost_beyond.wrapping_add(signed(charge.cost.get()));
            self.update_room();
        } else {
            let sum = &mut self.costs[usize::from(charge.is_on_device.get())];
            *sum = sum.wrapping_add(signed(charge.cost.get()));
        }
        self.entries = self.entries.wrapping_add(signed(1));
        charge.is_charged.set(is_charged);
        signed(cost_within(charge))
    }

    #[inline]
    fn own(&self) -> usize {
        self.costs[0].wrapping_add(self.costs[1])
    }

    #[inline]
    fn total(&self) -> usize {
        self.limits.shared.map_or(self.own(), |sum| sum.load(Relaxed))
    }
}

/// What an entry takes of the limit on bytes.
#[inline]
fn cost_within(charge: &Charge) -> usize {
    if charge.is_beyond_limit.get() { 0 } else { charge.cost.get() }
}
