//! A miss: watch, publish a placeholder, register with no lock held, and go live.

use crate::backend::Failure;
use crate::entry::{Check, Entry};
use crate::hold::Hold;
use crate::instance::Instance;
use crate::ledger::Ledger;
use crate::location::Origin;
use crate::merge::{Plan, Wish};
use crate::reclaim::BATCH;
use crate::{Access, AcquireOptions, Error, ErrorKind, Request, Uncached, UncachedReason};
use monitor_core::{AddrRange, MemoryKind};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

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
const UNCLASSIFIED: Uncached =
    UncachedReason::Unwatchable.because("a GPU driver could not say what the address is");

/// Why a request did not get an entry in the table.
enum Setback {
    Uncached(Uncached),
    Failed(Error),
}

impl Instance {
    /// Registers `asked`, for itself alone if there is already a reason in `uncached`.
    pub(crate) fn miss(
        &self,
        asked: AddrRange,
        access: Access,
        options: AcquireOptions,
        mut uncached: Option<Uncached>,
    ) -> Result<Hold, Error> {
        let origin = match options.kind {
            Some(kind) if kind.is_host() => Origin::default(),
            Some(MemoryKind::Managed) => return Err(managed(asked)),
            Some(kind) => Origin::confirm(self.monitors.devices(), kind, asked.start())
                .map_err(|error| error.on(asked))?,
            None => Origin::ask(self.monitors.devices(), asked.start()).unwrap_or_else(|why| {
                tracing::warn!(range = %asked, %why, "a GPU driver failed");
                uncached.get_or_insert(UNCLASSIFIED);
                Origin::default()
            }),
        };
        if origin.location().kind == MemoryKind::Managed {
            return Err(managed(asked));
        }
        tracing::debug!(range = %asked, ?access, kind = %origin.location().kind, "miss");

        let pages = asked.to_pages();
        let range = origin
            .allocation()
            .and_then(|allocation| allocation.range.intersection(pages))
            .unwrap_or(pages);
        let on_device = self.monitors.watch_device(&origin, asked);
        let watch = || match uncached {
            Some(why) => Err(why),
            None if range.len() > self.limits.largest_entry() => Err(TOO_LARGE),
            None => on_device.unwrap_or_else(|| self.monitors.watch_host(range)),
        };
        let count_upheavals = || self.store.upheavals.load(SeqCst);
        let (mut upheavals, mut watched) = (count_upheavals(), watch());
        if upheavals != count_upheavals() {
            // Most likely the watch itself found something amiss, and has mended it.
            (upheavals, watched) = (count_upheavals(), watch());
        }
        let request = Request { range, access, origin };
        let cached = watched
            .map_err(Setback::Uncached)
            .and_then(|check| self.cache(&Wish { request, asked, check, upheavals }));
        let result = match cached {
            Ok(entry) => Ok(entry),
            Err(Setback::Uncached(why)) => {
                self.register_alone(&Request { range: asked, ..request }, why)
            }
            Err(Setback::Failed(error)) => Err(error.on(asked)),
        };
        match result.as_ref().map(|entry| entry.details.uncached.get()) {
            Ok(None) => {}
            Ok(Some(why)) => tracing::debug!(range = %asked, %why, "served uncached"),
            Err(error) => tracing::debug!(%error, "refused"),
        }
        result.map(Hold::counted)
    }

    #[inline]
    fn cache(&self, wish: &Wish) -> Result<&'static Entry, Setback> {
        let store = self.store;
        let mut may_merge = true;
        loop {
            let (entry, plan) = self.place(wish, may_merge).map_err(Setback::Uncached)?;
            let registered = self.register(entry, !plan.is_merge());
            let is_sound = registered.is_ok() && store.upheavals.load(SeqCst) == wish.upheavals;
            // With nothing to replace, the books are already right.
            if is_sound && plan.replaces == 0 && entry.go_live() {
                if wish.check == Check::Device {
                    store.bell.ring(); // The background thread may have to start sweeping.
                }
                return Ok(entry);
            }
            match self.conclude(wish, entry, &plan, registered, is_sound) {
                Some(result) => return result.map_err(Setback::Failed),
                None => may_merge = false,
            }
        }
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
        if is_sound && entry.go_live() {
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
            serve_uncached(&mut ledger, entry, SPOILED);
            return Some(Ok(entry));
        };
        ledger.free_entry(entry);
        if gives_up_merge {
            ledger.absorb(store, wish, plan, None);
        }
        drop(ledger);
        (!gives_up_merge).then(|| Err(failure.explain(&wish.request)))
    }

    /// Makes room, and publishes a placeholder.
    #[inline]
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
            let excess = ledger.excess_bytes(store, plan.range.len().saturating_sub(plan.replaces));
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
            let request = Request { range: plan.range, ..wish.request };
            let entry = ledger.new_entry(store, &request, wish.check).map_err(|_| NO_TABLE)?;
            let published = store.index.publish(&mut ledger.writer, entry, plan.merged);
            if matches!(published, Ok(true)) {
                ledger.keep(store, entry);
                if self.limits.shared && ledger.excess_bytes(store, 0) > plan.replaces {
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
            Error::system("there is no memory for an entry", &cause).on(request.range)
        };
        let entry =
            self.store.lock().new_entry(self.store, request, Check::Nothing).map_err(no_memory)?;
        let registered = self.register(entry, true);
        let mut ledger = self.store.lock();
        ledger.counters.misses += 1;
        if let Err(failure) = registered {
            ledger.free_entry(entry);
            drop(ledger);
            return Err(failure.explain(request));
        }
        serve_uncached(&mut ledger, entry, why);
        Ok(entry)
    }

    /// Calls the registrar. If it has run out and we `insist`, unpins other memory and retries.
    #[inline(always)]
    fn register(&self, entry: &Entry, insist: bool) -> Result<(), Failure> {
        let process = self.store.process;
        let mut round = 0;
        loop {
            let unpins = process.unpins.load(SeqCst);
            // SAFETY: the cache is open. The entry is this thread's placeholder, with no key yet.
            let Err(failure) = (unsafe { self.backend.as_ref().register(entry) }) else {
                return Ok(());
            };
            if !insist
                || round == ROUNDS_OF_RELIEF
                || !failure.wants_room(&entry.request())
                || !process.relieve(round, entry.range().len(), unpins)
            {
                return Err(failure);
            }
            round += 1;
        }
    }
}

fn serve_uncached(ledger: &mut Ledger, entry: &Entry, why: Uncached) {
    entry.details.uncached.set(Some(why));
    entry.go_uncached();

    ledger.counters.uncached[why.reason() as usize] += 1;
}

fn managed(range: AddrRange) -> Error {
    let message =
        "managed memory migrates, so it cannot be registered; use device or pinned host memory";
    Error::new(ErrorKind::ManagedMemory, message).on(range)
}
