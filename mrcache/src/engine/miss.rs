//! A miss: watch, publish a placeholder, register with no lock held, and go live.

use crate::engine::instance::Instance;
use crate::engine::ledger::Ledger;
use crate::engine::merge::{Plan, Wish};
use crate::engine::reclaim::BATCH;
use crate::index::entry::Entry;
use crate::index::hold::{Block, Hold};
use crate::registrar::{Failure, note_device_registration};
use crate::watch::Check;
use crate::watch::Place;
use crate::{Access, AcquireOptions, Error, Request, Uncached, UncachedReason};
use monitor_core::AddrRange;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{io, mem};

/// Other threads may take the room that a miss has made. It tries this often.
const TRIES_FOR_ROOM: u32 = 16;
/// And this often, where it is the registrar that has none.
const ROUNDS_OF_RELIEF: u32 = 64;

const TOO_LARGE: Uncached =
    UncachedReason::OverLimit.because("the request alone exceeds max_bytes or max_entries");
const NO_ROOM: Uncached =
    UncachedReason::OverLimit.because("the cache is at its limit, and its entries are held");
const NO_TABLE: Uncached =
    UncachedReason::OverLimit.because("there is no memory for the cache's table");
const TWIN: Uncached =
    UncachedReason::Raced.because("another thread was registering the same pages");
const SPOILED: Uncached =
    UncachedReason::Raced.because("an event arrived while the pages were being registered");

/// Why a request did not get an entry in the table.
enum Setback {
    Uncached(Uncached),
    Failed(Error),
}

impl Instance {
    /// Registers `asked`, for itself alone if there is already a reason in `uncached`.
    #[inline]
    pub(crate) fn miss(
        &self,
        asked: AddrRange,
        access: Access,
        options: AcquireOptions,
        block: Option<&'static Block>,
        uncached: Option<Uncached>,
    ) -> Result<Hold, Error> {
        let place = self.monitors.locate(asked, options.kind)?;
        let request =
            Request::new(place.clip(asked.to_pages()), access).with_origin(*place.origin());
        let is_exempt = self.limits.shared && !self.is_locked(&request);
        let mut wish = Wish { request, asked, check: Check::Nothing, upheavals: 0, is_exempt };
        tracing::debug!(range = %asked, ?access, kind = %wish.request.location().kind, "miss");
        let watched = match uncached {
            Some(why) => Err(why),
            None => self.watch(&mut wish, &place),
        };
        match watched.map_err(Setback::Uncached).and_then(|()| self.cache(&wish, block)) {
            Ok(hold) => Ok(hold),
            Err(setback) => self.fall_back(&wish, setback),
        }
    }

    /// Whether the kernel charges a registration of this memory to the lock limit.
    #[inline]
    fn is_locked(&self, request: &Request) -> bool {
        // SAFETY: the cache is open.
        request.origin().device().is_none()
            || unsafe { self.backend.as_ref() }.locks_device_memory()
    }

    /// Has the pages watched, and notes what a hit on them must check.
    #[inline]
    fn watch(&self, wish: &mut Wish, place: &Place) -> Result<(), Uncached> {
        let range = wish.request.range();
        let counted = if wish.is_exempt { 1 } else { range.len() };
        if counted > self.limits.largest_entry() {
            return Err(TOO_LARGE);
        }
        let mut may_repeat = true;
        loop {
            wish.upheavals = self.store.upheavals.load(SeqCst);
            let watched = self.monitors.watch(place, range);
            // If the count has moved, most likely the watch found something amiss, and mended it.
            if wish.upheavals == self.store.upheavals.load(SeqCst) || !mem::take(&mut may_repeat) {
                return watched.map(|check| wish.check = check);
            }
        }
    }

    #[inline]
    fn cache(&self, wish: &Wish, block: Option<&'static Block>) -> Result<Hold, Setback> {
        let store = self.store;
        let mut may_merge = true;
        loop {
            let (entry, plan) = self.place(wish, may_merge).map_err(Setback::Uncached)?;
            let registered = self.register(entry, !plan.is_merge());
            if wish.is_exempt && self.is_locked(&wish.request) {
                store.lock().end_exemption(store, entry);
            }
            let is_sound = registered.is_ok() && store.upheavals.load(SeqCst) == wish.upheavals;
            // With nothing to replace, the books are already right.
            if is_sound
                && plan.replaces == 0
                && let Some(hold) = Hold::go_live(entry, block)
            {
                if wish.check == Check::Device {
                    store.bell.ring(); // The background thread may have to start sweeping.
                }
                return Ok(hold);
            }
            match self.conclude(wish, entry, &plan, registered, is_sound) {
                Some(result) => return result.map(Hold::counted).map_err(Setback::Failed),
                None => may_merge = false,
            }
        }
    }

    /// Serves a request that the cache cannot keep, or refuses it.
    #[cold]
    #[inline(never)]
    fn fall_back(&self, wish: &Wish, setback: Setback) -> Result<Hold, Error> {
        let result = match setback {
            Setback::Uncached(why) => {
                self.register_alone(&wish.request.with_range(wish.asked), why)
            }
            Setback::Failed(error) => Err(error.on(wish.asked)),
        };
        result.map(Hold::counted).inspect_err(|error| tracing::debug!(%error, "refused"))
    }

    /// Ends a miss that replaces entries or has gone wrong. `None` means that a merge has failed.
    #[inline(never)]
    fn conclude(
        &self,
        wish: &Wish,
        entry: &'static Entry,
        plan: &Plan,
        registered: Result<(), Failure>,
        is_sound: bool,
    ) -> Option<Result<&'static Entry, Error>> {
        let store = self.store;
        let gives_up_merge = plan.is_merge() && registered.is_err();
        let mut ledger = store.lock();
        ledger.counters.misses += u64::from(plan.is_merge() && !gives_up_merge);
        if is_sound && entry.go_live(false) {
            ledger.absorb(store, wish, plan, Some(entry));
            let is_over = ledger.excess_bytes(store, 0) > 0;
            drop(ledger);
            if is_over {
                let _ = store.reclaim();
            }
            store.bell.ring();
            return Some(Ok(entry));
        }
        ledger.withdraw(store, entry);
        let Err(failure) = registered else {
            serve_uncached(ledger, entry, SPOILED);
            return Some(Ok(entry));
        };
        ledger.free_entry(entry);
        if gives_up_merge {
            ledger.absorb(store, wish, plan, None);
        }
        drop(ledger);
        (!gives_up_merge)
            .then(|| Err(failure.explain(&wish.request, self.is_locked(&wish.request))))
    }

    /// Makes room, and publishes a placeholder.
    #[inline(never)]
    fn place(&self, wish: &Wish, mut may_merge: bool) -> Result<(&'static Entry, Plan), Uncached> {
        let store = self.store;
        for attempt in 0..TRIES_FOR_ROOM {
            let mut ledger = store.lock();
            ledger.collect(store);
            let backlog = if store.has_background.load(Relaxed) { BATCH } else { 1 };
            if attempt == 0 && ledger.doomed.len() >= backlog {
                drop(ledger);
                let _ = store.reclaim();
                continue;
            }
            let plan = ledger.plan(store, wish, may_merge).ok_or(TWIN)?;
            let more = plan.range.len().saturating_sub(plan.replaces);
            let excess = if wish.is_exempt { 0 } else { ledger.excess_bytes(store, more) };
            let is_full = ledger.kept.entries >= self.limits.entries;
            if is_full || excess > 0 {
                drop(ledger);
                // Evicting what this entry would have replaced gains nothing, so ask for ever more.
                let bytes = excess.saturating_mul(1 << attempt.saturating_sub(2));
                if !store.make_room(bytes, self.limits.shared && !is_full) {
                    break;
                }
                continue;
            }
            let entry = ledger
                .new_entry(store, plan.range, &wish.request, wish.check)
                .map_err(|_| NO_TABLE)?;
            let published = store.index.publish(&mut ledger.writer, entry, plan.merged);
            if matches!(published, Ok(true)) {
                ledger.keep(store, entry, wish.is_exempt);
                if self.limits.shared
                    && !wish.is_exempt
                    && ledger.excess_bytes(store, 0) > plan.replaces
                {
                    // Another cache has taken the room meanwhile.
                    ledger.withdraw(store, entry);
                    ledger.free_entry(entry);
                    continue;
                }
                entry.details.asked.set(wish.asked);
                entry.details.credit.set(wish.credit());
                ledger.counters.misses += u64::from(!plan.is_merge()); // A merge may yet be given up.
                return Ok((entry, plan));
            }
            ledger.free_entry(entry);
            published.map_err(|_| NO_TABLE)?;
            may_merge = false;
        }
        Err(NO_ROOM)
    }

    #[inline(never)]
    fn register_alone(&self, request: &Request, why: Uncached) -> Result<&'static Entry, Error> {
        if !self.store.has_background.load(Relaxed) {
            let _ = self.store.reclaim();
        }
        let no_memory = |cause: io::Error| {
            Error::system("there is no memory for an entry", &cause).on(request.range())
        };
        let entry = self
            .store
            .lock()
            .new_entry(self.store, request.range(), request, Check::Nothing)
            .map_err(no_memory)?;
        let registered = self.register(entry, true);
        let mut ledger = self.store.lock();
        ledger.counters.misses += 1;
        if let Err(failure) = registered {
            ledger.free_entry(entry);
            drop(ledger);
            return Err(failure.explain(request, self.is_locked(request)));
        }
        serve_uncached(ledger, entry, why);
        Ok(entry)
    }

    /// Calls the registrar. If it has run out and we `insist`, unpins other memory and retries.
    #[inline(always)]
    fn register(&self, entry: &Entry, insist: bool) -> Result<(), Failure> {
        let process = self.store.process;
        let mut round = 0;
        loop {
            let unpins = process.unpins.load(SeqCst);
            let start = std::time::Instant::now();
            // SAFETY: the cache is open. The entry is this thread's placeholder, with no key yet.
            let registered = unsafe { self.backend.as_ref().register(entry) };
            self.store.registering.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
            let Err(failure) = registered else {
                if entry.details.origin.get().device().is_some() {
                    note_device_registration();
                }
                return Ok(());
            };
            let request = entry.request();
            let relieve = |shortage| process.relieve(shortage, round, entry.range().len(), unpins);
            if !insist
                || round == ROUNDS_OF_RELIEF
                || !failure.shortage(&request, self.is_locked(&request)).is_some_and(relieve)
            {
                return Err(failure);
            }
            round += 1;
        }
    }
}

fn serve_uncached(mut ledger: MutexGuard<'_, Ledger>, entry: &Entry, why: Uncached) {
    entry.details.uncached.set(Some(why));
    entry.go_uncached();
    ledger.counters.count_uncached(why.reason());
    drop(ledger);
    crate::report::note_uncached(why);
    tracing::debug!(range = %entry.range(), %why, "served uncached");
}
