//! A miss, from top to bottom:
//!
//! 1. Find out where the memory is, back it with huge pages, and round the request.
//!    On a device, `device.rs` first tries the whole allocation.
//! 2. Have the monitors watch it.
//! 3. Under the lock, plan what to register, make room, and put a pending entry in the table.
//! 4. Call the registrar, with no lock held.
//! 5. Let the entry go live, unless an event has hit it meanwhile.
//!
//! A request that cannot be kept is registered for itself alone. One that finds another thread's
//! pending entry on its pages waits for that registration and shares it. The wait is bounded, so it
//! cannot close a cycle with a lock that the other thread's registrar wants.

use super::host::renew_exit_handler;
use super::instance::Instance;
use super::neighbours::ask_for_room;
use super::options::AcquireOptions;
use super::release::release;
use super::retry::Retry;
use super::store::Locked;
use crate::base::time::{now, timed, wait_by};
use crate::index::Hold;
use crate::policy::{CacheState, Conflict, Pending, Plan, Reclaimer};
use crate::registrar::{Failure, Request, Shortage, note_device_registration};
use crate::terms::{Error, ErrorKind, Uncached, UncachedReason};
use monitor_core::{AddrRange, MemoryKind, page_size};
use mrcache_process::heap;
use mrcache_watch::{Check, Place, Watch};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{iter, mem};

/// A miss waits for other threads' registrations for a second, and one more for each GiB that they
/// pin, but never for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// It gives up on sharing after this many of them have come to nothing.
const MOST_WAITS: u32 = 8;
/// So many of a cache's first registrations are timed exactly, and the rest by the coarse clock.
const TIMED_EXACTLY: u32 = 1024;

const TOO_SLOW: Uncached =
    UncachedReason::Raced.because("another registration of the same pages did not finish in time");
const RACED: Uncached =
    UncachedReason::Raced.because("an event arrived while the pages were being registered");
const CLOSING: Uncached = UncachedReason::Raced.because("the cache is closing");
const RECURSIVE: Uncached =
    UncachedReason::Raced.because("the registrar has asked for the pages that it is registering");
const TOO_DEEP: Uncached = UncachedReason::OverLimit.because(
    "the cache is at its limit, and cannot evict from so deep inside its registrar's callbacks",
);
const NO_TABLE: Uncached =
    UncachedReason::OverLimit.because("there is no memory for the cache's table");

impl Instance {
    /// Serves any request that the quick hit has not. Its caller is cold, and so is compiled for size.
    #[inline(never)]
    pub(crate) fn acquire(
        &self,
        request: &mut Request,
        options: &AcquireOptions,
    ) -> Result<Hold, Error> {
        if self.store.is_in_demand() {
            self.meet_demand();
        }
        self.find(request, options).or_else(|uncached| self.miss(request, options, uncached))
    }

    /// Registers a request, for itself alone if there is already a reason in `uncached`.
    #[inline(always)]
    pub(super) fn miss(
        &self,
        request: &mut Request,
        options: &AcquireOptions,
        uncached: Option<Uncached>,
    ) -> Result<Hold, Error> {
        let (asked, largest) = (request.range(), self.declared.largest());
        if asked.len() > largest {
            let text = format_args!(
                "the device registers at most {largest} bytes at once; ask for smaller parts"
            );
            return Err(Error::new(ErrorKind::TooLarge, heap::text(text)).on(asked));
        }
        self.refuse_if_managed(asked, options.kind.unwrap_or_default())?;
        let located = match options.kind.zip(options.reported_device) {
            Some((kind, device)) => Place::reported(kind, device, !self.monitors.is_off()),
            None => self.monitors.locate(asked, options.kind),
        };
        let place = match located {
            Ok(ref place) => place,
            Err(error) => return Err(Error::of_monitors(error)),
        };
        let kind = place.origin().location().kind;
        if kind != MemoryKind::Host {
            *request = request.with_origin(*place.origin());
        }
        mrcache_log::debug!(range = %asked, access = ?request.access(), %kind, "miss");
        let mut miss = Miss::new(self, request, options, uncached);
        if request.is_on_device() {
            self.refuse_if_managed(asked, kind)?;
            if let Some(hold) = miss.register_whole(place) {
                return Ok(hold);
            }
        }
        // This comes before the watch, which may fill the pages or keep the kernel from collapsing them.
        let is_plain = kind == MemoryKind::Host && !request.has_dmabuf();
        let witness = if is_plain { self.huge_pages.prepare(asked) } else { None };
        let hold = miss.register_cached(place).map_or_else(|| miss.register_uncached(), Ok)?;
        witness.into_iter().for_each(|witness| self.huge_pages.registered(witness));
        Ok(hold)
    }

    /// Whether the kernel charges a registration of this memory to the lock limit.
    #[inline]
    pub(super) fn is_locked(&self, request: &Request) -> bool {
        !request.is_on_device() || self.registrar.locks_device_memory()
    }
}

/// One request, and what has been tried for it.
pub(super) struct Miss<'a> {
    pub(super) cache: &'a Instance,
    pub(super) request: &'a Request,
    pub(super) options: &'a AcquireOptions,
    retry: Retry,
    /// A request counts as one miss, however many times it goes to the registrar.
    pub(super) is_counted: bool,
    /// Whether other memory may be unpinned if the registrar runs out.
    may_evict: bool,
    /// Why the request must be served uncached, once that is known.
    pub(super) uncached: Option<Uncached>,
    /// Why a rounding was passed over. It is the reason if the registrar refuses the narrower ones.
    passed_over: Option<Uncached>,
    /// The registrar's latest refusal, and of which bytes.
    refusal: Option<(Failure, AddrRange)>,
    /// The epoch in which the latest watch holds.
    epoch: u64,
}

impl<'a> Miss<'a> {
    #[inline]
    pub(super) fn new(
        cache: &'a Instance,
        request: &'a Request,
        options: &'a AcquireOptions,
        uncached: Option<Uncached>,
    ) -> Self {
        let (retry, is_counted, may_evict) = (Retry::default(), false, true);
        let (passed_over, refusal) = (None, None);
        Self {
            cache,
            request,
            options,
            retry,
            is_counted,
            may_evict,
            uncached,
            passed_over,
            refusal,
            epoch: 0,
        }
    }

    /// Gets the request an entry with all of `range`, if the registrar has room for that as it is.
    pub(super) fn register_if_room(&mut self, place: &Place, range: AddrRange) -> Option<Hold> {
        self.may_evict = false;
        self.watch(place, range).ok().and_then(|mut watch| self.carry_out(range, &mut watch))
    }

    /// Gets the request an entry in the table, or else notes why not.
    #[inline(always)]
    fn register_cached(&mut self, place: &Place) -> Option<Hold> {
        let request = self.request;
        for rounded in self.roundings(!request.has_dmabuf(), |range| place.clip(range)) {
            if self.uncached.is_some() {
                break;
            }
            let mut watched = self.watch(place, rounded);
            let watch = match watched {
                Ok(ref mut watch) => watch,
                // The trouble may lie in the pages that only the device's alignment has added.
                Err(why) if rounded.to_pages() != request.range().to_pages() => {
                    self.passed_over = Some(why);
                    continue;
                }
                Err(why) => return self.give_up(why),
            };
            if let Some(hold) = self.carry_out(rounded, watch) {
                return Some(hold);
            }
        }
        self.uncached = self.uncached.or(self.passed_over);
        None
    }

    /// The request rounded out as far as is useful, then less, and at last not at all. So rounding
    /// never makes a request fail that the device would take as it was asked. `clip` cuts a rounded
    /// range to what one registration may cover.
    #[inline]
    fn roundings<C: Fn(AddrRange) -> AddrRange>(
        &self,
        in_pages: bool,
        clip: C,
    ) -> impl Iterator<Item = AddrRange> + use<'a, C> {
        let (request, declared) = (self.request, &self.cache.declared);
        let (asked, mut previous) = (request.range(), AddrRange::default());
        let is_exact = self.options.uncached || declared.has_exact_ranges();
        let page = if in_pages && !is_exact { page_size() } else { 1 };
        // A pool's owner has vouched for no other pages.
        let alignment = if is_exact || self.options.is_pool { 1 } else { declared.unit() };
        let round_out = move |unit: usize| {
            let start = asked.start() & !(unit - 1);
            AddrRange::new(start, (asked.end().checked_add(unit - 1)? & !(unit - 1)) - start)
        };
        let mut units = [alignment.max(page), alignment.min(page), 1];
        iter::from_fn(move || {
            while let [unit @ (1..), second, third] = units {
                units = [second, third, 0];
                if let Some(range) = round_out(unit).map(|range| clip(range).hull(asked))
                    && request.may_grow_to(range)
                    && range.len() <= declared.largest()
                    && mem::replace(&mut previous, range) != range
                {
                    return Some(range);
                }
            }
            None
        })
    }

    /// Has the pages watched.
    #[inline(always)]
    fn watch(&mut self, place: &Place, range: AddrRange) -> Result<Watch, Uncached> {
        let (Instance { monitors, store, .. }, mut may_repeat) = (self.cache, true);
        if self.options.is_pool {
            // Its owner vouches for its pages, so a hit checks nothing. Events still retire it.
            monitors.listen_at(place, place.clip(range.to_pages()));
            self.epoch = store.epoch();
            return Ok(Watch::default());
        }
        loop {
            self.epoch = store.epoch();
            let watched = monitors.watch_at(place, place.clip(range.to_pages()));
            // If the epoch has moved, most likely the watch found something amiss, and mended it.
            if self.epoch != store.epoch() && mem::take(&mut may_repeat) {
                continue;
            }
            if matches!(watched, Err(why) if why == Uncached::TOO_MANY_MAPPINGS)
                && mem::take(&mut may_repeat)
                && self.cache.evict().unwrap_or(true)
            {
                continue;
            }
            // Its identity keeps a dma-buf fresh. A monitor only lets it go sooner.
            if watched.is_err() && self.request.has_dmabuf() && !monitors.is_off() {
                return Ok(Watch::default());
            }
            return watched;
        }
    }

    /// Registers `rounded` and what it is merged with, or shares the registration that another thread is making.
    #[inline(always)]
    fn carry_out(&mut self, rounded: AddrRange, watch: &mut Watch) -> Option<Hold> {
        let plan = &mut Plan::new(
            self.request,
            rounded,
            watch.check(),
            !self.cache.is_locked(self.request),
        );
        (plan.is_pool, plan.stays_small) = (self.options.is_pool, self.options.is_in_background);
        let (mut waits, mut deadline) = (0..MOST_WAITS, None);
        loop {
            let mut state = self.cache.store.lock();
            let published = self.publish(&mut state, plan);
            let counts_mappings = self.cache.mapping_count.is_due(&state.counters);
            state.finish();
            let mut pending = match published? {
                Ok(pending) => pending,
                Err(other) => match self.share(other, &mut deadline) {
                    Ok(hold) => return Some(hold),
                    Err(None) if waits.next().is_some() => continue,
                    Err(why) => return self.give_up(why.unwrap_or(TOO_SLOW)),
                },
            };
            if rounded != self.request.range()
                && !self.request.is_on_device()
                && self.cache.monitors.is_discarding_around(self.request.range(), rounded)
            {
                self.passed_over = Some(RACED);
            } else if plan.check != Check::File || self.widen(watch, plan) {
                // Nothing is evicted for the sake of more than was asked for, unless the entry is so
                // large that there is no room for it beside those that it takes in.
                let may_evict = self.may_evict && (!plan.is_widened() || plan.is_beyond_limit);
                let Instance { mapping_count, store, .. } = self.cache;
                let count = counts_mappings.then(|| mapping_count.before()).flatten();
                let outcome = self.call_registrar(&mut pending, may_evict);
                count.inspect(|count| mapping_count.after(store, *count));
                let Err(failure) = outcome else {
                    return Some(self.go_live(pending, plan, watch));
                };
                self.refusal = Some((failure, plan.rounded));
            }
            let mut state = self.cache.store.lock();
            state.abandon(pending);
            if !plan.is_widened() {
                return None;
            }
            state.forfeit_credit(plan);
            plan.may_merge = false;
        }
    }

    /// A watch on a file covers only its own pages, so a merge needs a wider one.
    #[inline(never)]
    fn widen(&self, watch: &mut Watch, plan: &Plan<'_>) -> bool {
        let mut renew = || self.cache.monitors.watch(plan.range()).map(|wider| *watch = wider);
        plan.range() == plan.rounded || renew().is_ok()
    }

    /// Completes `plan`, makes room for it, and puts its pending entry in the table. The error is a
    /// hold on another thread's entry that would serve the request.
    #[inline(never)]
    fn publish(
        &mut self,
        state: &mut Locked,
        plan: &mut Plan<'_>,
    ) -> Option<Result<Pending, Hold>> {
        let mut may_evict = true;
        state.prefetch(plan);
        state.pay_share(plan.rounded.len());
        loop {
            // A callback may ask while its cache closes, and nothing would retire the entry then.
            if state.reclaimer == Reclaimer::Closed {
                return self.give_up(CLOSING);
            }
            match state.complete(plan) {
                Ok(()) => {}
                Err(Conflict::Other(hold)) => return Some(Err(hold)),
                Err(Conflict::Own) => return self.give_up(RECURSIVE),
            }
            let cost = state.budget.cost_of(plan.rounded.len(), plan.is_exempt);
            if state.budget.lack(1, cost).is_some() && !plan.is_pool && mem::take(&mut may_evict) {
                if state.is_too_deep() {
                    return self.give_up(TOO_DEEP);
                }
                plan.is_beyond_limit =
                    state.budget.is_large(cost) && state.may_go_beyond_limit(plan, cost);
                if plan.is_beyond_limit {
                    state.make_room(plan.rounded.len(), CacheState::lack_beyond_limit);
                    continue;
                }
                // An entry that could never be kept needs no room, and a merge makes its own. Neither
                // counts against the limits until its release.
                if state.budget.could_keep(cost) && !plan.is_merge() {
                    make_room(state, plan, cost);
                    continue;
                }
            }
            match state.begin(plan) {
                Ok(Some(pending)) => {
                    self.count(state);
                    return Some(Ok(pending));
                }
                Ok(None) => plan.may_merge = false,
                Err(_) => return self.give_up(NO_TABLE),
            }
        }
    }

    /// Calls the registrar. If it has run out and the caller `may_evict`, this unpins other memory
    /// and calls it again.
    #[inline(always)]
    fn call_registrar(&mut self, pending: &mut Pending, may_evict: bool) -> Result<(), Failure> {
        let Instance { store, registrar, timed_registrations, .. } = self.cache;
        loop {
            let unpins = store.shared().unpins();
            let is_timed = timed_registrations.load(Relaxed) < TIMED_EXACTLY;
            let is_first = is_timed && timed_registrations.fetch_add(1, Relaxed) == 0;
            let (outcome, time) = timed(is_timed, || pending.register(&**registrar));
            store.count_registering(time);
            if is_first {
                renew_exit_handler(); // Many registrars set themselves up on their first call.
            }
            match outcome {
                Ok(()) if self.request.is_on_device() => note_device_registration(),
                Err(failure) if may_evict && self.evict_for(pending, &failure, unpins) => continue,
                _ => return outcome,
            }
            return Ok(());
        }
    }

    /// Unpins whatever would cure `failure`, and returns whether it is worth another try.
    #[cold]
    fn evict_for(&mut self, pending: &Pending, failure: &Failure, unpins: u64) -> bool {
        let (store, request) = (self.cache.store, pending.entry().record().request.get());
        let Some(shortage) = failure.shortage(&request, self.cache.is_locked(&request)) else {
            return false;
        };
        // Verbs says `ENOMEM` for a full table too. The count includes the pending entry.
        let is_full = |most: usize| store.counters().registrations > most as u64;
        let shortage = if self.cache.declared.most().is_some_and(is_full) {
            Shortage::Registrations
        } else {
            shortage
        };
        self.retry.make_room(store, shortage, request.range().len(), unpins)
    }

    /// Lets hits have a new registration, unless an event has got in the way.
    #[inline(always)]
    fn go_live(&self, pending: Pending, plan: &Plan<'_>, watch: &mut Watch) -> Hold {
        let (store, entry) = (self.cache.store, pending.entry());
        if plan.is_exempt && self.cache.is_locked(self.request) {
            store.lock().end_exemption(entry);
        }
        let is_intact =
            !self.request.is_on_device() || self.cache.finish_on_device(entry, self.request);
        let hold = match if is_intact && store.epoch() == self.epoch {
            pending.go_live(watch)
        } else {
            Err(pending)
        } {
            Ok(hold) => hold,
            Err(pending) => return self.serve_uncached(pending, RACED),
        };
        if entry.state().is_sampled_endlessly() {
            store.note_endless_sampling();
        }
        if let Some(why) = entry.record().uncached.get() {
            store.lock().counters.count_uncached(why.reason());
            mrcache_log::debug!(range = %entry.range(), %why, "served uncached");
        } else if plan.may_replace() && entry.record().serves_all_parts() {
            // Only an entry that can be kept takes the place of others.
            let mut state = store.lock();
            state.replace_covered(plan, Some(entry));
            state.pay_share(plan.range().len());
            state.finish();
        }
        if plan.check.needs_sweeps() {
            store.bell().ring(); // The background thread may have to start sweeping.
        }
        hold
    }

    /// Waits for another thread's registration, and takes it as a hit.
    #[cold]
    fn share(
        &self,
        other: Hold,
        deadline: &mut Option<Duration>,
    ) -> Result<Hold, Option<Uncached>> {
        let entry = other.entry();
        let patience = Duration::from_secs(1 + (entry.len() >> 30) as u64).min(LONGEST_WAIT);
        let deadline = *deadline.get_or_insert_with(|| now() + patience);
        let has_ended = wait_by(deadline, || !entry.state().is_pending());
        if entry.state().is_live() && entry.record().serves_part(self.request.range()) {
            return self.cache.accept(other, self.cache.seat(), self.request, self.options);
        }
        release(other);
        Err((!has_ended).then_some(TOO_SLOW))
    }

    #[cold]
    fn give_up<T>(&mut self, why: Uncached) -> Option<T> {
        self.uncached = Some(why);
        None
    }

    /// Serves a request that the cache cannot keep, or refuses it.
    #[cold]
    #[inline(never)]
    fn register_uncached(&mut self) -> Result<Hold, Error> {
        let (store, request) = (self.cache.store, self.request);
        let no_memory =
            |cause| Error::system("there is no memory for an entry", &cause).on(request.range());
        for range in self.roundings(false, |range| range) {
            let Some(why) = self.uncached else { break };
            let mut state = store.lock();
            state.pay_share(range.len());
            self.count(&mut state);
            let pending = state.begin_unlisted(request, range);
            state.finish();
            let mut pending = pending.map_err(no_memory)?;
            match self.call_registrar(&mut pending, true) {
                Ok(()) => return Ok(self.serve_uncached(pending, why)),
                Err(failure) => self.refusal = Some((failure, range)),
            }
            store.lock().abandon(pending);
        }
        // The last rounding is always the caller's own bytes, so there has been a refusal.
        let (failure, range) =
            self.refusal.take().unwrap_or((heap::NoMemory.into(), request.range()));
        let error = failure.explain(&request.with_range(range), self.cache.is_locked(request));
        let error = error.on(request.range());
        mrcache_log::debug!(%error, "refused");
        Err(error)
    }

    #[cold]
    fn serve_uncached(&self, pending: Pending, why: Uncached) -> Hold {
        let hold = self.cache.store.lock().serve_uncached(pending, why);
        mrcache_report::note_uncached(why);
        mrcache_log::debug!(range = %hold.entry().range(), %why, "served uncached");
        hold
    }

    #[inline]
    fn count(&mut self, state: &mut Locked) {
        state.counters.misses += u64::from(!mem::replace(&mut self.is_counted, true));
    }
}

/// The entries that the new one would replace go first, and then those of the largest cache.
#[inline(always)]
fn make_room(state: &mut Locked, plan: &Plan<'_>, cost: usize) {
    let store = state.store;
    if plan.may_replace() {
        state.replace_covered(plan, None);
    } else if state.budget.is_crowded_out(cost) {
        state.unlocked(|_| ask_for_room(store, cost));
    }
    state.make_room(plan.rounded.len(), |state| state.budget.lack(1, cost));
}
