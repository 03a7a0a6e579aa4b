//! A miss: watch, make room, publish a placeholder, register with no lock held, and go live.
//!
//! A thread that finds another's placeholder on its pages waits for that registration and shares
//! it. The wait is bounded, so it cannot close a cycle with a lock that the other's registrar wants.

use super::hit::Finder;
use super::host::renew_exit_handler;
use super::neighbours::ask_for_room;
use super::options::Query;
use super::release::release;
use super::relief::Relief;
use super::shapes::shapes;
use super::store::Store;
use super::work::Work;
use crate::base::time::{now, timed, wait_until};
use crate::books::{Backend, Books, Draft, Obstacle, Part, Plan, Profile, Registered, Wish};
use crate::config::Config;
use crate::index::Hold;
use crate::registrar::{Capabilities, Failure, Request, note_device_registration};
use crate::terms::{Error, ErrorKind, Uncached, UncachedReason};
use crate::watch::{Check, Place};
use monitor_core::AddrRange;
use monitor_core::internal::heap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A miss waits for other threads' registrations for a second, and one more for each GiB that they
/// pin, but never for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// It gives up on sharing after this many of them have come to nothing.
const MOST_RIVALS: u32 = 8;
/// So many of a cache's first registrations are timed exactly, and the rest by the coarse clock.
const TIMED_EXACTLY: u32 = 1024;

const TOO_DEEP: Uncached = UncachedReason::OverLimit.because(
    "the cache is at its limit, and cannot evict from so deep inside its registrar's callbacks",
);
const NO_TABLE: Uncached =
    UncachedReason::OverLimit.because("there is no memory for the cache's table");
const RIVAL: Uncached =
    UncachedReason::Raced.because("another registration of the same pages did not finish in time");
const SPOILED: Uncached =
    UncachedReason::Raced.because("an event arrived while the pages were being registered");

/// What a cache's misses need to know of its registrar.
pub(super) struct Registry {
    backend: Arc<dyn Backend>,
    device: Capabilities,
    /// Whether `monitors` is `none`, under which not even a dma-buf is kept.
    keeps_nothing: bool,
    /// How many registrations have been timed exactly.
    timed: AtomicU32,
}

impl Registry {
    /// A forked child adds no exit handler, as it may have inherited their lock.
    pub(super) fn new(backend: Arc<dyn Backend>, config: &Config, is_inherited: bool) -> Self {
        let (device, keeps_nothing) = (config.declared(), config.monitors().is_none());
        Self { backend, device, keeps_nothing, timed: u32::from(is_inherited).into() }
    }

    /// Registers the request, for itself alone if there is already a reason in `uncached`.
    #[inline]
    pub(super) fn miss(
        &self,
        finder: Finder<'_>,
        query: &Query,
        uncached: Option<Uncached>,
    ) -> Result<Hold, Error> {
        let (asked, largest) = (query.range, self.device.largest());
        if asked.len() > largest {
            let text = format_args!(
                "the device registers at most {largest} bytes at once; ask for smaller parts"
            );
            return Err(Error::new(ErrorKind::TooLarge, heap::text(text)).on(asked));
        }
        let place = finder.monitors().locate(asked, query.kind)?;
        let request = Request::new(asked, query.access)
            .with_origin(*place.origin())
            .with_extras(query.extras);
        tracing::debug!(range = %asked, access = ?query.access, kind = %request.location().kind, "miss");
        let (store, relief) = (finder.store(), Relief::default());
        let mut miss =
            Miss { registry: self, finder, store, query, request, relief, is_counted: false };
        match uncached.map_or_else(|| miss.keep(&place), |why| Err(Setback::Uncached(why))) {
            Ok(hold) => Ok(hold),
            Err(setback) => miss.fall_back(setback),
        }
    }

    /// Whether the kernel charges a registration of this memory to the lock limit.
    #[inline]
    fn is_locked(&self, request: &Request) -> bool {
        request.origin().device().is_none() || self.backend.locks_device_memory()
    }
}

/// Why a request has not got an entry in the table.
enum Setback {
    Uncached(Uncached),
    /// The registrar has refused this request.
    Refused(Failure, AddrRange),
    /// There is no memory even for an uncached registration.
    Error(Error),
}

/// What came of looking for a place in the table.
enum Placement {
    Placed(Draft, Plan),
    Rival(Hold),
}

struct Miss<'a> {
    registry: &'a Registry,
    finder: Finder<'a>,
    store: &'static Store,
    query: &'a Query,
    /// For the caller's own bytes.
    request: Request,
    relief: Relief,
    is_counted: bool,
}

impl Miss<'_> {
    /// Gets the request an entry in the table.
    #[inline]
    fn keep(&mut self, place: &Place) -> Result<Hold, Setback> {
        let (asked, is_dmabuf) = (self.query.range, self.request.has_dmabuf());
        let mut outcome = Err(Setback::Uncached(NO_TABLE));
        for range in shapes(asked, !is_dmabuf, self.registry.device, |range| place.clip(range)) {
            let (check, upheavals) = self.watch(place, range).map_err(Setback::Uncached)?;
            let request = self.request.with_range(range);
            let wish =
                Wish { request, asked, check, is_exempt: !self.registry.is_locked(&request) };
            outcome = self.keep_shape(&wish, upheavals);
            if !matches!(outcome, Err(Setback::Refused(..))) {
                break;
            }
        }
        outcome
    }

    /// Has the pages watched. Returns what a hit must check, and the store's upheavals till then.
    #[inline]
    fn watch(&self, place: &Place, range: AddrRange) -> Result<(Check, u64), Uncached> {
        let mut may_repeat = true;
        loop {
            let upheavals = self.store.upheavals();
            let watched = match self.finder.monitors().watch(place, place.clip(range.to_pages())) {
                // Its identity keeps a dma-buf fresh. A monitor only lets it go sooner.
                Err(_) if self.request.has_dmabuf() && !self.registry.keeps_nothing => {
                    Ok(Check::default())
                }
                watched => watched,
            };
            // If the count has moved, most likely the watch found something amiss, and mended it.
            if upheavals == self.store.upheavals() || !mem::take(&mut may_repeat) {
                return watched.map(|check| (check, upheavals));
            }
        }
    }

    #[inline]
    fn keep_shape(&mut self, wish: &Wish, upheavals: u64) -> Result<Hold, Setback> {
        let (mut may_widen, mut rivals, mut deadline) = (true, 0..MOST_RIVALS, None);
        loop {
            let (draft, plan) = match self.place(wish, may_widen).map_err(Setback::Uncached)? {
                Placement::Placed(draft, plan) => (draft, plan),
                Placement::Rival(rival) => match self.share(rival, &mut deadline) {
                    Ok(hold) => return Ok(hold),
                    Err(None) if rivals.next().is_some() => continue,
                    Err(why) => return Err(Setback::Uncached(why.unwrap_or(RIVAL))),
                },
            };
            let is_wider = plan.is_wider_than(wish);
            match self.register(draft, &plan.request(wish), !is_wider) {
                Ok(registered) => return Ok(self.conclude(registered, wish, &plan, upheavals)),
                Err((draft, failure)) => {
                    let mut desk = self.store.lock();
                    desk.abandon(draft, true);
                    if !is_wider {
                        return Err(Setback::Refused(failure, wish.request.range()));
                    }
                    desk.absorb(wish, &plan, None);
                    may_widen = false;
                }
            }
        }
    }

    /// Pays a share of the backlog, makes room, and publishes a placeholder.
    #[inline(never)]
    fn place(&mut self, wish: &Wish, mut may_widen: bool) -> Result<Placement, Uncached> {
        let (mut work, mut may_evict) = (Work::on(self.store), true);
        work.pay_share();
        let placement = loop {
            let plan = match work.desk().plan(wish, may_widen) {
                Ok(plan) => plan,
                Err(Obstacle::Rival(rival)) => break Ok(Placement::Rival(rival)),
                Err(Obstacle::Itself) => break Err(RIVAL),
            };
            let (budget, len) = (work.desk().budget(), wish.request.range().len());
            let cost = budget.cost_of(len, wish.is_exempt);
            let lack = |books: &Books| books.budget().lack(1, cost);
            // An entry that replaces others makes its own room, and one that could never be kept
            // needs none. Neither counts against the limits until its release.
            if budget.lack(1, cost).is_some() && mem::take(&mut may_evict) {
                let (could_keep, is_crowded_out) =
                    (budget.could_keep(cost), budget.is_crowded_out(cost));
                if work.is_too_deep() {
                    break Err(TOO_DEEP);
                }
                if could_keep && !plan.replaces_entries() {
                    if is_crowded_out {
                        work.unlocked(|| ask_for_room(self.store, cost));
                    }
                    work.make_room(len, lack);
                    continue;
                }
            }
            match work.desk().begin(self.store, wish, &plan) {
                Ok(Some(draft)) => {
                    self.count(work.desk());
                    break Ok(Placement::Placed(draft, plan));
                }
                Ok(None) => may_widen = false,
                Err(_) => break Err(NO_TABLE),
            }
        };
        work.end();
        placement
    }

    /// Waits for another thread's registration, and takes it as a hit.
    #[cold]
    fn share(
        &self,
        rival: Hold,
        deadline: &mut Option<Duration>,
    ) -> Result<Hold, Option<Uncached>> {
        let entry = rival.entry();
        let patience =
            Duration::from_secs(1 + (entry.range().len() >> 30) as u64).min(LONGEST_WAIT);
        let has_ended = wait_until(*deadline.get_or_insert_with(|| now() + patience), || {
            !entry.state().is_placeholder()
        });
        if entry.state().is_live() {
            return self.finder.accept(rival, self.query);
        }
        release(rival);
        Err((!has_ended).then_some(RIVAL))
    }

    /// Lets hits have a new registration, unless an event has got in the way.
    #[inline]
    fn conclude(&self, registered: Registered, wish: &Wish, plan: &Plan, upheavals: u64) -> Hold {
        if wish.is_exempt && self.registry.is_locked(&wish.request) {
            self.store.lock().end_exemption(&registered);
        }
        let is_watched = self.store.upheavals() == upheavals;
        let hold = match if is_watched { registered.go_live() } else { Err(registered) } {
            Ok(hold) => hold,
            Err(registered) => return self.serve_uncached(registered, true, SPOILED),
        };
        if hold.entry().state().is_frozen() {
            self.store.note_frozen_entry();
        }
        if let Some(why) = Profile::of(hold.entry()).uncached() {
            self.store.lock().count_uncached(why);
            tracing::debug!(range = %hold.entry().range(), %why, "served uncached");
        }
        if plan.replaces_entries() || plan.is_wider_than(wish) {
            let mut work = Work::on(self.store);
            work.desk().absorb(wish, plan, Some(&hold));
            work.pay_share();
            work.end();
        }
        if wish.check.needs_sweeps() {
            self.store.bell().ring(); // The background thread may have to start sweeping.
        }
        hold
    }

    /// Serves a request that the cache cannot keep, or refuses it.
    #[cold]
    #[inline(never)]
    fn fall_back(&mut self, mut setback: Setback) -> Result<Hold, Error> {
        if let Setback::Uncached(why) = setback {
            for range in shapes(self.query.range, false, self.registry.device, |range| range) {
                match self.register_alone(&self.request.with_range(range), why) {
                    Ok(hold) => return Ok(hold),
                    Err(latest) => setback = latest,
                }
            }
        }
        let error = match setback {
            Setback::Refused(failure, range) => failure
                .explain(&self.request.with_range(range), self.registry.is_locked(&self.request)),
            Setback::Error(error) => error,
            Setback::Uncached(why) => Error::new(ErrorKind::RegistrarFailed, why.detail()),
        };
        let error = error.on(self.query.range);
        tracing::debug!(%error, "refused");
        Err(error)
    }

    fn register_alone(&mut self, request: &Request, why: Uncached) -> Result<Hold, Setback> {
        let mut work = Work::on(self.store);
        work.pay_share();
        self.count(work.desk());
        let draft = work.desk().begin_alone(self.store, request);
        work.end();
        let draft = draft.map_err(|cause| {
            Setback::Error(Error::system("there is no memory for an entry", &cause))
        })?;
        match self.register(draft, request, true) {
            Ok(registered) => Ok(self.serve_uncached(registered, false, why)),
            Err((draft, failure)) => {
                self.store.lock().abandon(draft, false);
                Err(Setback::Refused(failure, request.range()))
            }
        }
    }

    #[cold]
    fn serve_uncached(&self, registered: Registered, is_listed: bool, why: Uncached) -> Hold {
        let hold = self.store.lock().serve_uncached(registered, is_listed, why);
        crate::report::note_uncached(why);
        tracing::debug!(range = %hold.entry().range(), %why, "served uncached");
        hold
    }

    /// Calls the registrar. If it has run out and we `insist`, unpins other memory and retries.
    #[inline(always)]
    fn register(
        &mut self,
        mut draft: Draft,
        request: &Request,
        insist: bool,
    ) -> Result<Registered, (Draft, Failure)> {
        let Registry { backend, timed: count, .. } = self.registry;
        loop {
            let unpins = self.store.commons().unpins();
            let number = (count.load(Relaxed) < TIMED_EXACTLY).then(|| count.fetch_add(1, Relaxed));
            let (outcome, time) = timed(number.is_some(), || draft.register(&**backend, request));
            self.store.count_registering(time);
            if number == Some(0) {
                renew_exit_handler(); // Many registrars set themselves up on their first call.
            }
            let failure;
            (draft, failure) = match outcome {
                Ok(registered) => {
                    request.origin().device().inspect(|_| note_device_registration());
                    return Ok(registered);
                }
                Err(refused) => refused,
            };
            let shortage = insist
                .then(|| failure.shortage(request, self.registry.is_locked(request)))
                .flatten();
            if !shortage.is_some_and(|it| {
                self.relief.relieve(self.store, it, request.range().len(), unpins)
            }) {
                return Err((draft, failure));
            }
        }
    }

    /// Counts the request as a miss, however many times it goes to the registrar.
    #[inline]
    fn count(&mut self, books: &mut Books) {
        if !mem::replace(&mut self.is_counted, true) {
            books.count_miss();
        }
    }
}
