//! What a miss enters in the books.

use super::{Books, replace};
use crate::base::barrier;
use crate::books::backlog::Errand;
use crate::books::budget::Aim;
use crate::books::calls::{Draft, Registered};
use crate::books::merge::{Credit, Plan, Wish};
use crate::books::part::Part;
use crate::books::profile::Profile;
use crate::books::record::Home;
use crate::index::{Entry, Hold, Offer, Warmth};
use crate::registrar::Request;
use crate::terms::{Access, AccessSet, Uncached, UncachedReason};
use monitor_core::AddrRange;
use mrcache_watch::Check;
use std::io;

const BEYOND_LIMITS: Uncached = UncachedReason::OverLimit.because(
    "the request alone exceeds max_bytes or max_entries, so it is shared only while it is held",
);

/// Why a wish has no plan.
pub(crate) enum Obstacle {
    /// Another thread has just registered what would serve it, or is doing so. This holds that.
    Rival(Hold),
    /// This thread is itself in the middle of registering it.
    Itself,
}

impl Books {
    /// Decides what to register. It merges only where nothing has to be evicted for that.
    #[inline]
    pub(crate) fn plan(
        &mut self,
        wish: &Wish<'_>,
        may_widen: bool,
        plan: &mut Plan,
    ) -> Result<(), Obstacle> {
        self.keeper.expect(wish.fingerprint());
        let budget = self.keeper.budget();
        let has_room = |len: usize, replaced: usize| {
            budget.could_keep(budget.cost_of(len, wish.is_exempt))
                && budget.lack(1, budget.cost_of(len.saturating_sub(replaced), wish.is_exempt))
                    != Some(Aim::Bytes)
        };
        loop {
            match self.planner.plan(wish, may_widen, has_room, plan) {
                Ok(()) => return Ok(()),
                Err(rival)
                    if rival.state().is_placeholder() && Errand::of(rival).is_this_threads() =>
                {
                    return Err(Obstacle::Itself);
                }
                Err(rival) if rival.life().hold_if_listed() => {
                    return Err(Obstacle::Rival(Hold::counted(rival)));
                }
                Err(_) => {} // An event has just retired it.
            }
        }
    }

    /// Puts a placeholder in the table. `None` means that an event has got in the way of a merge.
    #[inline]
    pub(crate) fn begin(
        &mut self,
        home: Home,
        wish: &Wish<'_>,
        plan: &Plan,
    ) -> io::Result<Option<Draft>> {
        let entry =
            self.new_entry(home, wish.request, plan.extent(), wish.check, self.keeper.warmth())?;
        let published = self.index.publish(&mut self.writer, entry, plan.merged());
        if !matches!(published, Ok(true)) {
            self.unpin(entry);
            self.free(entry);
            return published.map(|_| None);
        }
        Credit::of(entry).begin(wish);
        self.to_sweep += usize::from(wish.check.needs_sweeps());
        let cost = self.budget().cost_of(plan.extent().0.len(), wish.is_exempt);
        self.budget().price(entry, cost);
        if !self.budget().could_keep(cost) {
            Profile::of(entry).set_uncached(BEYOND_LIMITS);
            Errand::of(entry).stay_out(true);
        }
        self.keeper.admit(entry, wish.fingerprint(), &mut self.surveyor);
        Ok(Some(Draft::new(entry)))
    }

    /// A placeholder that stays out of the table.
    pub(crate) fn begin_alone(
        &mut self,
        home: Home,
        request: &Request,
        range: AddrRange,
    ) -> io::Result<Draft> {
        self.new_entry(home, request, (range, request.access()), Check::default(), Warmth::Frozen)
            .map(Draft::new)
    }

    #[inline(always)]
    fn new_entry(
        &mut self,
        home: Home,
        request: &Request,
        (range, access): (AddrRange, Access),
        check: Check,
        warmth: Warmth,
    ) -> io::Result<&'static Entry> {
        let (entry, served) = (self.entries.take(home)?, self.planner.served_by(access));
        Profile::of(entry).begin(request, (range, access), check, served);
        Errand::of(entry).begin();
        let plain = if request.is_plain() { served } else { AccessSet::default() };
        let needs_care = !check.is_quick() || !barrier::is_asymmetric();
        entry.begin(Offer { range, plain, warmth, needs_care });
        self.surveyor.entry_begins(entry);
        self.counters.registrations += 1;
        self.counters.pinned_bytes = self.counters.pinned_bytes.wrapping_add(range.len() as u64);
        Ok(entry)
    }

    /// Counts the bytes of a placeholder that was taken to be exempt.
    pub(crate) fn end_exemption(&mut self, registered: &Registered) {
        let entry = registered.entry();
        self.keeper.reprice(entry, self.budget().cost_of(entry.range().len(), false));
    }

    /// Retires the entries that a new live one replaces. `None` stands for one that has failed.
    pub(crate) fn absorb(&mut self, wish: &Wish<'_>, plan: &Plan, new: Option<&Hold>) {
        match new {
            Some(new) => self.replace_all(wish, plan, Some(new.entry())),
            None => self.planner.absorb(wish, plan, None, |_| {}),
        }
        self.counters.merges += u64::from(new.is_some() && plan.extent().0 != wish.range);
    }

    /// Retires the entries that a plan would replace, because there is no room for both.
    #[cold]
    pub(crate) fn make_way(&mut self, wish: &Wish<'_>, plan: &Plan) {
        self.replace_all(wish, plan, None);
    }

    fn replace_all(&mut self, wish: &Wish<'_>, plan: &Plan, new: Option<&'static Entry>) {
        self.surveyor.glance();
        let replace = |old| replace(old, self.index, &mut self.keeper, &self.surveyor);
        self.planner.absorb(wish, plan, new, replace);
    }

    /// Keeps a registration for its one request. `is_listed` says that it came from `begin`.
    pub(crate) fn serve_uncached(
        &mut self,
        registered: Registered,
        is_listed: bool,
        why: Uncached,
    ) -> Hold {
        Profile::of(registered.entry()).set_uncached(why);
        self.count_uncached(why);
        self.withdraw(registered.entry(), is_listed, true);
        registered.into_hold()
    }

    /// Gives up a placeholder that the registrar has refused.
    pub(crate) fn abandon(&mut self, draft: Draft, is_listed: bool) {
        let hold = draft.into_hold();
        self.withdraw(hold.entry(), is_listed, false);
        self.unpin(hold.entry());
        // Threads that have waited for it may still hold it, and then the last of them frees it.
        hold.release().inspect(|(entry, _)| self.free(entry));
    }

    fn withdraw(&mut self, entry: &'static Entry, is_listed: bool, has_key: bool) {
        if is_listed {
            self.unlist(entry);
            self.keeper.budget_mut().set_charged(entry, false);
        }
        Errand::of(entry).stay_out(has_key);
        entry.life().go_uncached();
    }
}
