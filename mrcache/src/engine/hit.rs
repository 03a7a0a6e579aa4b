//! The hits that need more than the table's first hint and the thread's next slot.

use super::host::THREAD_END;
use super::options::Query;
use super::release::release;
use super::store::Store;
use crate::books::{Part, Profile};
use crate::index::{Entry, Hold, OwnSeat};
use crate::terms::{Uncached, UncachedReason};
use monitor_core::MemoryKind;
use mrcache_watch::{Monitors, Verdict};

const REQUESTED: Uncached =
    UncachedReason::Requested.because("the caller asked for an uncached registration");
const NAMELESS: Uncached = UncachedReason::Unwatchable
    .because("this kernel does not tell one dma-buf from another; that needs Linux 5.3");

/// Looks for entries on behalf of the calling thread, which it must not leave.
#[derive(Clone, Copy)]
pub(super) struct Finder<'a> {
    store: &'static Store,
    monitors: &'a Monitors,
    seat: Option<OwnSeat>,
}

impl<'a> Finder<'a> {
    /// Gives the thread a seat on its first request, and sees to that seat's needs later.
    #[inline]
    pub(super) fn new(store: &'static Store, monitors: &'a Monitors) -> Self {
        let seat = match store.index().seats().own() {
            Some(seat) if !seat.needs_tending() => Some(seat),
            seat => tend(store, seat),
        };
        Self { store, monitors, seat }
    }

    #[inline]
    pub(super) fn store(&self) -> &'static Store {
        self.store
    }

    #[inline]
    pub(super) fn monitors(&self) -> &'a Monitors {
        self.monitors
    }

    /// Holds a fresh entry that serves the request. The error has a reason if the request must
    /// be served uncached.
    #[inline]
    pub(super) fn find(&self, query: &Query) -> Result<Hold, Option<Uncached>> {
        if query.is_uncached {
            return Err(Some(REQUESTED));
        }
        if !query.request.has_own_identity() {
            return Err(Some(NAMELESS));
        }
        let (identity, access) = (query.request.identity(), query.request.access());
        let is_plain = query.request.is_plain();
        let suits = |entry: &Entry| match is_plain {
            true => entry.serves_plain(access),
            false => Profile::of(entry).serves(access, &identity),
        };
        self.accept(
            self.store
                .index()
                .hold(self.seat, query.request.range(), suits, release)
                .ok_or(None)?,
            query,
        )
    }

    /// Counts a hit on a held entry that has been live, if it still is once its monitors have had
    /// their say. Otherwise it releases the entry.
    #[inline]
    pub(super) fn accept(&self, hold: Hold, query: &Query) -> Result<Hold, Option<Uncached>> {
        let entry = hold.entry();
        let is_as_stated = |kind: MemoryKind| {
            kind.is_host() || kind == Profile::of(entry).request().location().kind
        };
        let confirmed = self.confirm(entry, query);
        if confirmed.is_err() || !entry.state().is_live() || !query.kind.is_none_or(is_as_stated) {
            release(hold);
            return Err(confirmed.err());
        }
        if entry.state().is_frozen()
            && Profile::of(entry).uncached().is_none()
            && self.store.is_thawing()
        {
            entry.life().thaw();
        }
        self.seat.map_or_else(|| self.store.count_stray_hit(), OwnSeat::count_hit);
        Ok(hold)
    }

    /// Asks the monitors, and retires the entry if it is stale.
    #[inline]
    fn confirm(&self, entry: &'static Entry, query: &Query) -> Result<(), Uncached> {
        if !entry.state().needs_care() && self.seat.is_some_and(OwnSeat::allows_quick_hit) {
            return Ok(());
        }
        let profile = Profile::of(entry);
        match self.monitors.confirm(
            profile.check(),
            profile.request().origin(),
            query.request.range(),
        ) {
            Verdict::Fresh => {}
            Verdict::Stale => self.store.retire(entry),
            Verdict::Unknown(why) => return Err(why),
        }
        Ok(())
    }
}

#[cold]
fn tend(store: &'static Store, seat: Option<OwnSeat>) -> Option<OwnSeat> {
    if seat.is_some() {
        store.lock().surveyor().tend_this_thread();
        return seat;
    }
    store.index().seats().vacancy().filter(|_| THREAD_END.arm())?;
    store.lock().surveyor().seat_this_thread()
}
