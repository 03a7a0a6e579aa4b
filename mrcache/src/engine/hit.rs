//! The hits that need more than the table's first hint and the thread's next slot.

use super::host::leave_seats_at_thread_end;
use super::instance::Instance;
use super::options::AcquireOptions;
use super::release::release;
use crate::index::{Entry, Hold, OwnSeat};
use crate::registrar::Request;
use crate::terms::{Uncached, UncachedReason};
use monitor_core::{AddrRange, MemoryKind};
use mrcache_watch::Verdict;
use std::sync::atomic::Ordering::Relaxed;

const REQUESTED: Uncached =
    UncachedReason::Requested.because("the caller asked for an uncached registration");
const NAMELESS: Uncached = UncachedReason::Unwatchable
    .because("this kernel does not tell one dma-buf from another; that needs Linux 5.3");

impl Instance {
    /// Holds a fresh entry that serves the request. The error has a reason if the request must
    /// be served uncached.
    #[inline]
    pub(crate) fn find(
        &self,
        request: &Request,
        options: &AcquireOptions,
    ) -> Result<Hold, Option<Uncached>> {
        if let Some(why) = Self::reason_not_to_cache(request, options) {
            return Err(Some(why));
        }
        // Most misses end here, on pages where the table has nothing.
        let (seat, first_byte) = (self.seat(), AddrRange::saturating(request.range().start(), 1));
        if self.index().table().is_clear(first_byte, |entry| entry.state().is_live()) {
            return Err(None);
        }
        let (identity, access) = (request.identity(), request.access());
        let suits = |entry: &Entry| match request.has_dmabuf() {
            false => entry.serves(request.tag(), access),
            true => entry.record().serves(access, &identity),
        };
        let suits = |entry: &Entry| {
            suits(entry)
                && (!entry.state().needs_check() || entry.record().serves_part(request.range()))
        };
        let class = (request.tag(), access);
        // A pool goes before any entry around it, which might need a check or be stale.
        let is_pool = |entry: &Entry| entry.record().is_pool() && suits(entry);
        let pool = self
            .has_had_pools
            .load(Relaxed)
            .then(|| self.index().hold(seat, request.range(), class, is_pool, release));
        let any = || self.index().hold(seat, request.range(), class, suits, release);
        let hold = pool.flatten().or_else(any).ok_or(None)?;
        self.accept(hold, seat, request, options)
    }

    /// Why no entry may serve the request, whatever its memory is.
    #[inline]
    pub(super) fn reason_not_to_cache(
        request: &Request,
        options: &AcquireOptions,
    ) -> Option<Uncached> {
        if options.uncached {
            Some(REQUESTED)
        } else {
            (!request.has_own_identity()).then_some(NAMELESS)
        }
    }

    /// Counts a hit on a held entry that has been live, if it still is once its monitors have had
    /// their say. Otherwise it releases the entry.
    #[inline]
    pub(super) fn accept(
        &self,
        hold: Hold,
        seat: Option<OwnSeat>,
        request: &Request,
        options: &AcquireOptions,
    ) -> Result<Hold, Option<Uncached>> {
        let entry = hold.entry();
        let is_as_stated = |kind: MemoryKind| {
            // A driver's managed memory passes for its device memory, as it does on a miss.
            kind.is_host()
                || [kind, MemoryKind::Managed]
                    .contains(&entry.record().request.get().location().kind)
        };
        let is_quick = !entry.state().needs_check() && seat.is_some_and(OwnSeat::allows_quick_hit);
        let confirmed = if is_quick || entry.record().is_pool() {
            Ok(())
        } else {
            self.confirm(entry, request)
        };
        if confirmed.is_err() || !entry.state().is_live() || !options.kind.is_none_or(is_as_stated)
        {
            release(hold);
            return Err(confirmed.err());
        }
        if entry.state().is_sampled_endlessly()
            && entry.record().uncached.get().is_none()
            && self.store.may_end_sampling()
        {
            entry.life().let_sampling_end();
        }
        seat.map_or_else(|| self.store.count_seatless_hit(), OwnSeat::count_hit);
        Ok(hold)
    }

    /// Asks the monitors, and retires the entry if it is stale.
    #[inline]
    fn confirm(&self, entry: &'static Entry, request: &Request) -> Result<(), Uncached> {
        let record = entry.record();
        #[expect(unsafe_code)]
        // SAFETY: the caller holds the entry, which has been live.
        let watch = unsafe { &*record.watch.as_ptr() };
        match self.monitors.confirm_at(watch, record.request.get().origin(), request.range()) {
            Verdict::Fresh => {}
            Verdict::Stale => self.store.retire(entry),
            Verdict::Unknown(why) => return Err(why),
        }
        Ok(())
    }

    /// The calling thread's seat. It gets one on its first request, if one is free.
    #[inline]
    pub(super) fn seat(&self) -> Option<OwnSeat> {
        match self.index().seats().own() {
            Some(seat) if !seat.needs_upkeep() => Some(seat),
            seat => self.take_or_keep_up(seat),
        }
    }

    #[cold]
    fn take_or_keep_up(&self, seat: Option<OwnSeat>) -> Option<OwnSeat> {
        if seat.is_some() {
            self.store.lock().scanner.keep_up_this_thread();
            return seat;
        }
        self.index().seats().vacancy().filter(|_| leave_seats_at_thread_end())?;
        self.store.lock().scanner.seat_this_thread()
    }
}
