//! What a miss does under the lock, in the order in which it does it.

use super::CacheState;
use super::calls::Pending;
use super::merge::Plan;
use crate::base::barrier;
use crate::index::{Coverage, Entry, Hold, Sampling};
use crate::record::Record;
use crate::registrar::Request;
use crate::terms::{Access, AccessSet, Uncached, UncachedReason};
use monitor_core::AddrRange;
use mrcache_process::this_thread;
use mrcache_watch::Check;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

const BEYOND_LIMITS: Uncached = UncachedReason::OverLimit.because(
    "the request alone exceeds max_bytes or max_entries, so it is shared only while it is held",
);

/// An entry that is in the way of a new one, because it would serve the same request.
pub(crate) enum Conflict {
    /// Another thread has just registered it, or is doing so. This holds it.
    Other(Hold),
    /// This thread is itself in the middle of registering it.
    Own,
}

/// What a new entry is for.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Cached,
    Pool,
    Uncached,
}

impl CacheState {
    /// Starts to fetch what [`begin`](Self::begin) will read for a request in host memory.
    #[inline]
    pub(crate) fn prefetch(&self, plan: &Plan<'_>) {
        self.eviction_order[0].prefetch(plan.fingerprint());
    }

    /// Decides what `plan` is to register.
    #[inline]
    pub(crate) fn complete(&mut self, plan: &mut Plan<'_>) -> Result<(), Conflict> {
        loop {
            let Err(existing) = self.choose_extent(plan) else { return Ok(()) };
            if existing.state().is_pending()
                && existing.record().calls.thread.get() == this_thread()
            {
                return Err(Conflict::Own);
            }
            // This fails if an event has just retired it.
            if existing.life().hold_if_listed() {
                return Err(Conflict::Other(Hold::counted(existing)));
            }
        }
    }

    /// Puts a pending entry in the table. `None` means that an event has got in the way of a merge.
    #[inline]
    pub(crate) fn begin(&mut self, plan: &Plan<'_>) -> io::Result<Option<Pending>> {
        let purpose = if plan.is_pool { Use::Pool } else { Use::Cached };
        let entry =
            self.new_entry(plan.request, plan.range(), plan.access(), plan.check, purpose)?;
        let published = self.index.publish(&mut self.writer, entry, plan.merged());
        if !matches!(published, Ok(true)) {
            self.count_unpinned(entry);
            self.free(entry);
            return published.map(|_| None);
        }
        let (record, cost) = (entry.record(), self.budget.cost_of(entry.len(), plan.is_exempt));
        plan.open_credit(&record.credit);
        self.to_sweep += usize::from(plan.check.needs_sweeps());
        self.budget.price(entry, cost, plan.is_beyond_limit);
        if plan.is_pool {
            return Ok(Some(Pending::new(entry, true))); // It is never idle, and so never charged.
        }
        if !plan.is_beyond_limit && !self.budget.could_keep(cost) {
            record.uncached.set(Some(BEYOND_LIMITS));
            record.calls.needs_retired.set(false);
        }
        self.line_up(entry, plan.fingerprint());
        Ok(Some(Pending::new(entry, true)))
    }

    /// Makes a pending entry that stays out of the table, for a request that is served uncached.
    pub(crate) fn begin_unlisted(
        &mut self,
        request: &Request,
        range: AddrRange,
    ) -> io::Result<Pending> {
        let entry =
            self.new_entry(request, range, request.access(), Check::default(), Use::Uncached)?;
        Ok(Pending::new(entry, false))
    }

    #[inline(always)]
    fn new_entry(
        &mut self,
        request: &Request,
        range: AddrRange,
        rights: Access,
        check: Check,
        purpose: Use,
    ) -> io::Result<&'static Entry> {
        let entry = self.free_entries.take()?;
        entry.ensure_record(self.index.seats(), || self.records.place(Record::new(self.id)))?;

        let record = entry.record();
        let (served, sampling) = match purpose {
            Use::Cached => (self.served_by(rights), self.sampling()),
            Use::Pool if self.rights_nest => (AccessSet::within(rights), Sampling::Off),
            Use::Pool => (self.served_by(rights), Sampling::Off),
            Use::Uncached => (self.served_by(rights), Sampling::Endless),
        };
        record.begin(request, range, rights, check, served);
        record.is_pool.store(purpose == Use::Pool, Relaxed);
        let is_exact = self.has_exact_ranges && rights.is_remote() && purpose != Use::Pool;
        if is_exact {
            record.serve_only_around(range);
        }
        record.calls.needs_deregister.set(true);
        record.calls.needs_retired.set(true);
        record.calls.thread.set(this_thread());
        let served = if request.has_dmabuf() { AccessSet::default() } else { served };
        let needs_check = !check.is_quick() || !barrier::is_asymmetric();
        let tag = request.tag();
        entry.begin(Coverage { range, served, tag, is_exact, sampling, needs_check });
        self.scanner.entry_begins(entry);
        self.counters.registrations += 1;
        self.counters.pinned_bytes = self.counters.pinned_bytes.wrapping_add(range.len() as u64);
        Ok(entry)
    }

    /// Gives a pending entry that was taken to be exempt its cost, which is charged at its release.
    pub(crate) fn end_exemption(&mut self, entry: &'static Entry) {
        self.set_aside(entry);
        let cost = self.budget.cost_of(entry.len(), false);
        self.budget.price(entry, cost, self.budget.keeps_beyond_limit(cost, false));
    }

    /// Keeps a new registration for its one request.
    pub(crate) fn serve_uncached(&mut self, pending: Pending, why: Uncached) -> Hold {
        pending.entry().record().uncached.set(Some(why));
        self.counters.count_uncached(why.reason());
        self.withdraw(pending)
    }

    /// Gives up a pending entry that the registrar has refused.
    pub(crate) fn abandon(&mut self, pending: Pending) {
        let hold = self.withdraw(pending);
        self.count_unpinned(hold.entry());
        // Threads that have waited for it may still hold it, and then the last of them frees it.
        hold.release().inspect(|(entry, _)| self.free(entry));
    }

    fn withdraw(&mut self, pending: Pending) -> Hold {
        let entry = pending.entry();
        if pending.is_listed() {
            self.unlist(entry);
            self.budget.set_charged(entry, false);
        }
        entry.record().calls.needs_retired.set(false);
        entry.record().calls.needs_deregister.set(pending.has_key());
        entry.life().go_uncached();
        pending.into_hold()
    }
}
