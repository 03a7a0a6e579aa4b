//! The half of a cache that is under its lock: pools, lists and accounts.

use crate::base::list::{List, address};
use crate::base::pool::{Arena, Pool};
use crate::engine::backend::Lease;
use crate::engine::details::Rest;
use crate::engine::store::Store;
use crate::index::entry::Entry;
use crate::index::hold::Block;
use crate::index::table::Writer;
use crate::watch::Check;
use crate::{Counters, Request};
use monitor_core::AddrRange;
use monitor_core::internal::event_readers;
use std::io;

use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Default)]
pub(crate) struct Limits {
    pub(crate) entries: usize,
    pub(crate) bytes: usize,
    /// Whether `bytes` bounds the sum over all the caches that have this set.
    pub(crate) shared: bool,
}

impl Limits {
    pub(crate) fn largest_entry(self) -> usize {
        if self.entries == 0 { 0 } else { self.bytes }
    }
}

/// What counts against the limits: entries from their placeholder until a reclaimer has them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Kept {
    pub(crate) entries: usize,
    pub(crate) bytes: usize,
    pub(crate) on_devices: usize,
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) backend: Option<Lease>,
    pub(crate) limits: Limits,
    /// Other caches must no longer call the registrar.
    pub(crate) closing: bool,
    /// The cache has gone, and the store is free as soon as its last entry is.
    pub(crate) closed: bool,
    /// `registrations` counts the entries that are out of their pool.
    pub(crate) counters: Counters,
    pub(crate) kept: Kept,

    pub(crate) writer: Writer,
    pub(crate) blocks: Arena<Block>,
    rests: Arena<Rest>,
    entries: Pool<Entry>,

    pub(crate) ring: Ring,
    /// Queued entries that are out of the table.
    pub(crate) doomed: List<Entry>,
    pub(crate) surveys: u64,
}

impl Ledger {
    /// A placeholder that the caller holds, not yet in the table. It may be wider than its request.
    #[inline(always)]
    pub(crate) fn new_entry(
        &mut self,
        store: &'static Store,
        range: AddrRange,
        request: &Request,
        check: Check,
    ) -> io::Result<&'static Entry> {
        let entry = self.entries.take()?;
        if entry.details.rest.load(Relaxed).is_null() {
            let rest = self.rests.make().inspect_err(|_| self.entries.give(entry))?;
            rest.store.store(address(store), Relaxed);
            entry.details.rest.store(address(rest), Relaxed);
        }
        entry.details.used.set(false);
        entry.details.origin.set(*request.origin());
        entry.details.uncached.set(None);
        entry.begin(range, request.access(), check);
        self.counters.registrations += 1;
        self.counters.pinned_bytes = self.counters.pinned_bytes.wrapping_add(range.len() as u64);
        self.counters.peak_pinned_bytes =
            self.counters.peak_pinned_bytes.max(self.counters.pinned_bytes);
        Ok(entry)
    }

    /// Takes back an entry that has no key, is out of the table, and that only the caller has.
    pub(crate) fn free_entry(&mut self, entry: &'static Entry) {
        entry.end();
        self.entries.give(entry);
        self.counters.registrations -= 1;
        self.counters.pinned_bytes =
            self.counters.pinned_bytes.wrapping_sub(entry.range().len() as u64);
    }

    /// Counts an entry that has been put in the table.
    pub(crate) fn keep(&mut self, store: &Store, entry: &'static Entry, is_exempt: bool) {
        self.ring.push(entry);
        entry.details.exempt.set(is_exempt);
        entry.details.kept.set(true);
        self.account(store, entry, 1);
    }

    /// Counts the bytes of a placeholder that was taken to be exempt.
    pub(crate) fn end_exemption(&mut self, store: &Store, entry: &Entry) {
        if entry.details.kept.get() && entry.details.exempt.get() {
            self.account(store, entry, -1);
            entry.details.exempt.set(false);
            self.account(store, entry, 1);
        }
    }

    /// Stops counting an entry. Returns whether it was still counted.
    pub(crate) fn stop_keeping(&mut self, store: &Store, entry: &Entry) -> bool {
        let was_kept = entry.details.kept.replace(false);
        if was_kept {
            self.account(store, entry, -1);
        }
        was_kept
    }

    fn account(&mut self, store: &Store, entry: &Entry, sign: isize) {
        let len = if entry.details.exempt.get() { 0 } else { entry.range().len() };
        let bytes = sign.wrapping_mul(len as isize);
        self.kept.entries = self.kept.entries.wrapping_add_signed(sign);
        self.kept.bytes = self.kept.bytes.wrapping_add_signed(bytes);
        if entry.state().check().needs_sweeps() {
            self.kept.on_devices = self.kept.on_devices.wrapping_add_signed(sign);
        }
        if self.limits.shared {
            store.process.shared_bytes.fetch_add(bytes as usize, Relaxed);
        }
    }

    /// By how many bytes the limit would be exceeded if `more` were kept.
    pub(crate) fn excess_bytes(&self, store: &Store, more: usize) -> usize {
        let kept = if self.limits.shared {
            store.process.shared_bytes.load(Relaxed)
        } else {
            self.kept.bytes
        };
        kept.saturating_add(more).saturating_sub(self.limits.bytes)
    }

    /// Whether an entry of `len` bytes fits, in the place of others that have `replaced` bytes.
    pub(crate) fn has_room_for(&self, store: &Store, len: usize, replaced: usize) -> bool {
        len <= self.limits.largest_entry()
            && self.excess_bytes(store, len.saturating_sub(replaced)) == 0
    }

    /// Undoes the publishing and keeping of a placeholder.
    pub(crate) fn withdraw(&mut self, store: &Store, entry: &'static Entry) {
        self.unlink(store, entry);
        self.stop_keeping(store, entry);
    }

    /// Takes an entry out of the table, if it is there.
    fn unlink(&mut self, store: &Store, entry: &'static Entry) {
        if self.ring.remove(entry) {
            self.writer.remove(&store.index.table, entry);
        }
    }

    /// Lines up a queued entry, which is on no list, for the next pass.
    #[inline]
    pub(crate) fn doom(&mut self, store: &Store, entry: &'static Entry) {
        self.unlink(store, entry);
        self.doomed.push_back(entry);
    }

    /// Takes over what events and releases have queued.
    #[inline]
    pub(crate) fn collect(&mut self, store: &Store) {
        store.index.take_queued().for_each(|entry| self.doom(store, entry));
        self.writer.recycle(event_readers());
    }
}

/// The entries that are in the table, in a circle, with a hand on the oldest.
#[derive(Default)]
pub(crate) struct Ring {
    hand: Option<&'static Entry>,
    pub(crate) len: usize,
}

impl Ring {
    /// The entry under the hand, which moves on.
    pub(crate) fn turn(&mut self) -> Option<&'static Entry> {
        let entry = self.hand?;
        self.hand = entry.details.neighbours.get().map(|(_, after)| after);
        Some(entry)
    }

    /// Adds an entry just behind the hand.
    fn push(&mut self, entry: &'static Entry) {
        let after = *self.hand.get_or_insert(entry);
        let before = after.details.neighbours.get().map_or(entry, |(before, _)| before);
        entry.details.neighbours.set(Some((before, after)));
        join(before, entry);
        join(entry, after);
        self.len += 1;
    }

    fn remove(&mut self, entry: &'static Entry) -> bool {
        let Some((before, after)) = entry.details.neighbours.take() else { return false };
        join(before, after);
        self.len -= 1;
        if self.hand.is_some_and(|hand| std::ptr::eq(hand, entry)) {
            self.hand = (self.len > 0).then_some(after);
        }
        true
    }
}

fn join(first: &'static Entry, second: &'static Entry) {
    first.details.neighbours.update(|pair| pair.map(|(before, _)| (before, second)));
    second.details.neighbours.update(|pair| pair.map(|(_, after)| (first, after)));
}
