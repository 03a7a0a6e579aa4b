//! A miss: watch, make room, publish a placeholder, register with no lock held, and go live.
//!
//! A thread that finds another's placeholder on its pages waits for that registration and shares
//! it. The wait is bounded, so it cannot close a cycle with a lock that the other's registrar wants.

use super::hit::Finder;
use super::options::Query;
use super::placement::{Placement, place};
use super::registry::Registry;
use super::release::release;
use super::relief::Relief;
use super::shapes::shapes;
use super::store::Store;
use super::work::Work;
use crate::base::time::{now, wait_until};
use crate::books::{Part, Plan, Profile, Registered, Wish};
use crate::index::Hold;
use crate::registrar::Failure;
use crate::terms::{Error, ErrorKind, Uncached, UncachedReason};
use monitor_core::{AddrRange, MemoryKind};
use mrcache_process::heap;
use mrcache_watch::{Check, Place};
use std::mem;
use std::time::Duration;

/// A miss waits for other threads' registrations for a second, and one more for each GiB that they
/// pin, but never for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// It gives up on sharing after this many of them have come to nothing.
const MOST_RIVALS: u32 = 8;

const RIVAL: Uncached =
    UncachedReason::Raced.because("another registration of the same pages did not finish in time");
const SPOILED: Uncached =
    UncachedReason::Raced.because("an event arrived while the pages were being registered");

/// Registers a request, for itself alone if there is already a reason in `uncached`.
#[inline]
pub(super) fn miss(
    registry: &Registry,
    finder: Finder<'_>,
    query: &mut Query,
    uncached: Option<Uncached>,
) -> Result<Hold, Error> {
    let (asked, largest) = (query.request.range(), registry.device().largest());
    if asked.len() > largest {
        let text = format_args!(
            "the device registers at most {largest} bytes at once; ask for smaller parts"
        );
        return Err(Error::new(ErrorKind::TooLarge, heap::text(text)).on(asked));
    }
    let located = finder.monitors().locate(asked, query.kind);
    let place = match located {
        Ok(ref place) => place,
        Err(error) => return Err(Error::of_monitors(error)),
    };
    let kind = place.origin().location().kind;
    if kind != MemoryKind::Host {
        query.request = query.request.with_origin(*place.origin());
    }
    mrcache_log::debug!(range = %asked, access = ?query.request.access(), %kind, "miss");
    let (store, relief) = (finder.store(), Relief::default());
    let mut miss =
        Miss { registry, finder, store, query, relief, is_counted: false, uncached, refusal: None };
    match miss.keep(place) {
        Some(hold) => Ok(hold),
        None => miss.fall_back(),
    }
}

struct Miss<'a> {
    registry: &'a Registry,
    finder: Finder<'a>,
    store: &'static Store,
    query: &'a Query,
    relief: Relief,
    is_counted: bool,
    /// Why the request must be served uncached, once that is known.
    uncached: Option<Uncached>,
    /// The registrar's latest refusal, and of which bytes.
    refusal: Option<(Failure, AddrRange)>,
}

impl Miss<'_> {
    /// Gets the request an entry in the table, or else notes why not.
    #[inline]
    fn keep(&mut self, place: &Place) -> Option<Hold> {
        let (request, mut unwatched) = (&self.query.request, None);
        for range in
            shapes(request, !request.has_dmabuf(), self.registry.device(), |it| place.clip(it))
        {
            if self.uncached.is_some() {
                break;
            }
            let (check, upheavals) = match self.watch(place, range) {
                Ok(watched) => watched,
                // The trouble may lie in the pages that only the device's alignment has added.
                Err(why) if range.to_pages() != request.range().to_pages() => {
                    unwatched = Some(why);
                    continue;
                }
                Err(why) => return self.give_up(why),
            };
            let wish = Wish { request, range, check, is_exempt: !self.registry.is_locked(request) };
            if let Some(hold) = self.keep_shape(&wish, upheavals) {
                return Some(hold);
            }
        }
        self.uncached = self.uncached.or(unwatched);
        None
    }

    /// Has the pages watched. Returns what a hit must check, and the store's upheavals till then.
    #[inline]
    fn watch(&self, place: &Place, range: AddrRange) -> Result<(Check, u64), Uncached> {
        let (monitors, mut may_repeat) = (self.finder.monitors(), true);
        loop {
            let upheavals = self.store.upheavals();
            let watched = monitors.watch(place, place.clip(range.to_pages()));
            // If the count has moved, most likely the watch found something amiss, and mended it.
            if upheavals != self.store.upheavals() && mem::take(&mut may_repeat) {
                continue;
            }
            match watched {
                Ok(check) => return Ok((check, upheavals)),
                // Its identity keeps a dma-buf fresh. A monitor only lets it go sooner.
                Err(_) if self.query.request.has_dmabuf() && !monitors.are_off() => {
                    return Ok((Check::default(), upheavals));
                }
                Err(why) => return Err(why),
            }
        }
    }

    #[inline]
    fn keep_shape(&mut self, wish: &Wish<'_>, upheavals: u64) -> Option<Hold> {
        let (mut may_widen, mut rivals, mut deadline) = (true, 0..MOST_RIVALS, None);
        let mut plan = Plan::plain(wish);
        loop {
            let draft = match place(self.store, wish, &mut plan, may_widen, &mut self.is_counted) {
                Placement::Placed(draft) => draft,
                Placement::Denied(why) => return self.give_up(*why),
                Placement::Rival(rival) => match self.share(rival, &mut deadline) {
                    Ok(hold) => return Some(hold),
                    Err(None) if rivals.next().is_some() => continue,
                    Err(why) => return self.give_up(why.unwrap_or(RIVAL)),
                },
            };
            // Nothing is evicted for the sake of more than was wished for.
            let is_wider = plan.is_wider_than(wish);
            match self.registry.register(self.store, draft, (!is_wider).then_some(&mut self.relief))
            {
                Ok(registered) => return Some(self.conclude(registered, wish, &plan, upheavals)),
                Err((draft, failure)) => {
                    self.refusal = Some((failure, wish.range));
                    let mut desk = self.store.lock();
                    desk.abandon(draft, true);
                    if !is_wider {
                        return None;
                    }
                    desk.absorb(wish, &plan, None);
                    may_widen = false;
                }
            }
        }
    }

    #[cold]
    fn give_up<T>(&mut self, why: Uncached) -> Option<T> {
        self.uncached = Some(why);
        None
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
        let deadline = *deadline.get_or_insert_with(|| now() + patience);
        let has_ended = wait_until(deadline, || !entry.state().is_placeholder());
        if entry.state().is_live() {
            return self.finder.accept(rival, self.query);
        }
        release(rival);
        Err((!has_ended).then_some(RIVAL))
    }

    /// Lets hits have a new registration, unless an event has got in the way.
    #[inline]
    fn conclude(
        &self,
        registered: Registered,
        wish: &Wish<'_>,
        plan: &Plan,
        upheavals: u64,
    ) -> Hold {
        if wish.is_exempt && self.registry.is_locked(wish.request) {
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
            mrcache_log::debug!(range = %hold.entry().range(), %why, "served uncached");
        } else if plan.may_replace(wish) {
            // Only an entry that can be kept takes the place of others.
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
    fn fall_back(&mut self) -> Result<Hold, Error> {
        let request = &self.query.request;
        if let Some(why) = self.uncached {
            for range in shapes(request, false, self.registry.device(), |range| range) {
                if let Some(hold) = self.register_alone(range, why)? {
                    return Ok(hold);
                }
            }
        }
        // The last shape is always the caller's own bytes, so there has been a refusal.
        let (failure, range) =
            self.refusal.take().unwrap_or((heap::NoMemory.into(), request.range()));
        let error = failure.explain(&request.with_range(range), self.registry.is_locked(request));
        let error = error.on(request.range());
        mrcache_log::debug!(%error, "refused");
        Err(error)
    }

    /// `None` means that the registrar has refused.
    fn register_alone(&mut self, range: AddrRange, why: Uncached) -> Result<Option<Hold>, Error> {
        let (mut work, request) = (Work::on(self.store), &self.query.request);
        work.pay_share();
        work.desk().count_miss(&mut self.is_counted);
        let draft = work.desk().begin_alone(self.store, request, range);
        work.end();
        let no_memory =
            |cause| Error::system("there is no memory for an entry", &cause).on(request.range());
        match self.registry.register(self.store, draft.map_err(no_memory)?, Some(&mut self.relief))
        {
            Ok(registered) => Ok(Some(self.serve_uncached(registered, false, why))),
            Err((draft, failure)) => {
                self.store.lock().abandon(draft, false);
                self.refusal = Some((failure, range));
                Ok(None)
            }
        }
    }

    #[cold]
    fn serve_uncached(&self, registered: Registered, is_listed: bool, why: Uncached) -> Hold {
        let hold = self.store.lock().serve_uncached(registered, is_listed, why);
        mrcache_report::note_uncached(why);
        mrcache_log::debug!(range = %hold.entry().range(), %why, "served uncached");
        hold
    }
}
