//! The books as a whole: each entry's way from the pool to the table, the backlog and back.

use super::backlog::{Backlog, Errand};
use super::budget::{Aim, Budget, Limits};
use super::calls::{Backend, Chore, Done, Draft, Registered, Task};
use super::keeper::{Keeper, Step};
use super::merge::{Credit, Plan, Planner, Wish};
use super::part::Part;
use super::profile::Profile;
use super::queue::{Name, Queue};
use super::record::{Entries, Home};
use crate::base::barrier;
use crate::base::time::{now, wait_until};
use crate::index::{Entry, Hold, Index, Offer, Queued, Sighting, Surveyor, Warmth, Writer};
use crate::registrar::Request;
use crate::terms::{Access, AccessSet, Counters, Uncached, UncachedReason};
use crate::watch::Check;
use monitor_core::AddrRange;
use monitor_core::internal::{Grace, event_readers};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, ptr};

const BEYOND_LIMITS: Uncached = UncachedReason::OverLimit.because(
    "the request alone exceeds max_bytes or max_entries, so it is shared only while it is held",
);

/// What a cache opens its books with.
pub(crate) struct Terms {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) limits: Limits,
    pub(crate) rights_nest: bool,
    /// The length of the largest registration.
    pub(crate) largest: usize,
}

/// Why a wish has no plan.
pub(crate) enum Obstacle {
    /// Another thread has just registered what would serve it, or is doing so. This holds that.
    Rival(Hold),
    /// This thread is itself in the middle of registering it.
    Itself,
}

pub(crate) struct Books {
    index: &'static Index,
    writer: Writer,
    surveyor: Surveyor,
    entries: Entries,
    planner: Planner,
    keeper: Keeper,
    /// Retired entries that are still in the table.
    queued: Queued,
    backlog: Backlog,
    backend: Option<Arc<dyn Backend>>,
    /// `registrations` counts the entries that are out of their pool.
    counters: Counters,
    /// How many entries in the table need their monitors swept.
    to_sweep: usize,
}

impl Books {
    pub(crate) fn new(index: &'static Index, generation: u64) -> Self {
        Self {
            index,
            writer: Writer::default(),
            surveyor: Surveyor::new(index.seats(), generation, Sighting::of),
            entries: Entries::default(),
            planner: Planner::new(index.table()),
            keeper: Keeper::new(Limits::default()),
            queued: Queued::default(),
            backlog: Backlog::default(),
            backend: None,
            counters: Counters::default(),
            to_sweep: 0,
        }
    }

    /// Starts a cache's use of books that have no entry.
    pub(crate) fn open(&mut self, terms: Terms) {
        self.planner.open(terms.rights_nest, terms.largest);
        (self.keeper, self.backend) = (Keeper::new(terms.limits), Some(terms.backend));
        self.counters = Counters::default();
        self.counters.hits = self.surveyor.hits().wrapping_neg();
    }

    /// Gives the registrar up, if no entry is left.
    pub(crate) fn close(&mut self) -> Option<Arc<dyn Backend>> {
        self.backend.take_if(|_| self.counters.registrations == 0)
    }

    pub(crate) fn surveyor(&mut self) -> &mut Surveyor {
        &mut self.surveyor
    }

    pub(crate) fn budget(&self) -> &Budget {
        self.keeper.budget()
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters.hits = counters.hits.wrapping_add(self.surveyor.hits());
        counters.note_peak();
        counters
    }

    pub(crate) fn pinned_bytes(&self) -> u64 {
        self.counters.pinned_bytes
    }

    /// Counts a request as one miss, however many times it goes to the registrar.
    #[inline]
    pub(crate) fn count_miss(&mut self, is_counted: &mut bool) {
        self.counters.misses += u64::from(!mem::replace(is_counted, true));
    }

    pub(crate) fn count_uncached(&mut self, why: Uncached) {
        self.counters.count_uncached(why.reason());
    }

    pub(crate) fn needs_sweeps(&self) -> bool {
        self.to_sweep > 0
    }

    /// How many held entries will not report their release.
    pub(crate) fn watched(&self) -> usize {
        self.keeper.watched()
    }
}

/// A miss.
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

/// Retires an entry whose place a wider one takes. One that is known to be held goes on serving
/// requests until its release, because the wider one may be evicted before then.
fn replace(old: &'static Entry, index: &Index, keeper: &mut Keeper, surveyor: &Surveyor) {
    Credit::of(old).mark_replaced();
    if surveyor.is_known_held(old) {
        keeper.set_aside(old);
    } else {
        index.retire(old, old.range());
    }
}

/// The way out.
impl Books {
    /// Moves at most `most` of the entries that events have retired from the table to the backlog.
    #[inline]
    pub(crate) fn collect(&mut self, most: usize) {
        for _ in 0..most {
            if self.queued.is_empty() {
                self.queued = self.index.take_queued();
            }
            let Some(entry) = self.queued.next() else { break };
            self.take_in(entry);
        }
        self.writer.recycle(event_readers());
    }

    /// Collects the entries that an event has retired and will never queue, because a signal
    /// handler has jumped out of it. To tell those from events that are only slow, it waits for
    /// the event path, but just briefly, as it has the lock. Returns `false` if that was too short.
    #[cold]
    pub(crate) fn collect_abandoned(&mut self) -> bool {
        const PATIENCE: Duration = Duration::from_millis(2);
        let table = self.index.table();
        let retired_in = |range: AddrRange, is_wanted: &dyn Fn(&Entry) -> bool| {
            let mut found = None;
            table.walk(range, |entry| {
                found = found.or(Some(entry).filter(|it| it.state().is_retired() && is_wanted(it)));
            });
            found
        };
        self.collect(usize::MAX);
        while let Some(suspect) = retired_in(AddrRange::ALL, &|_| true) {
            let mut grace = Grace::default();
            if !wait_until(now() + PATIENCE, || event_readers().poll(&mut grace)) {
                return false;
            }
            self.collect(usize::MAX);
            retired_in(suspect.range(), &|entry| ptr::eq(entry, suspect))
                .inspect(|entry| self.take_in(entry));
        }
        true
    }

    #[inline]
    fn take_in(&mut self, retired: &'static Entry) {
        self.unlist(retired);
        self.surveyor.chill(retired);
        self.requeue(retired);
    }

    /// Takes a queued entry that is out of the table, such as a parked one that has been released.
    #[inline]
    pub(crate) fn requeue(&mut self, entry: &'static Entry) {
        self.keeper.budget_mut().set_charged(entry, true);
        self.backlog.doom(entry);
    }

    /// Follows the release of a spared entry. Returns it, evicted, if it cannot be kept.
    pub(crate) fn take_back(&mut self, entry: &'static Entry) -> Option<&'static Entry> {
        if self.is_replaced(entry) {
            replace(entry, self.index, &mut self.keeper, &self.surveyor);
            return None;
        }
        self.keeper.take_back(entry, &mut self.surveyor).then(|| self.evicted(entry))
    }

    /// Whether the entry is still live only because it was held when a wider one took its place.
    pub(crate) fn is_replaced(&self, entry: &Entry) -> bool {
        entry.state().is_live() && Credit::of(entry).is_replaced()
    }

    /// Takes back those of the next `most` watched entries that have been released.
    #[inline]
    pub(crate) fn poll(&mut self, most: usize) {
        for _ in 0..most.min(self.watched()) {
            if let Some(entry) = self.keeper.poll(&self.surveyor).and_then(|it| self.take_back(it))
            {
                self.backlog.add_claimed(entry);
            }
        }
    }

    /// Follows the last release of an uncached entry. Returns it if it must be deregistered.
    pub(crate) fn end_uncached(&mut self, entry: &'static Entry) -> Option<&'static Entry> {
        if Errand::of(entry).has_key() {
            return Some(entry);
        }
        self.free(entry);
        None
    }

    /// Begins the deregistration of an entry that `take_back` or `end_uncached` has returned.
    pub(crate) fn chore_on(&mut self, entry: &'static Entry) -> Option<Chore> {
        let task = self.backlog.begin(entry, true);
        self.chore(task)
    }

    /// Leaves the deregistration of such an entry to the backlog.
    pub(crate) fn defer(&mut self, entry: &'static Entry) {
        self.backlog.add_claimed(entry);
    }

    /// The backlog's next chore.
    #[inline]
    pub(crate) fn next_chore(&mut self) -> Option<Chore> {
        let task = self.backlog.next(&mut self.surveyor, self.keeper.budget_mut())?;
        self.chore(task)
    }

    /// The next chore towards making room, for as long as the books still `lack` it. What is
    /// retired goes first, and then what is idle.
    #[inline]
    pub(crate) fn make_room(&mut self, lack: impl Fn(&Self) -> Option<Aim>) -> Option<Chore> {
        loop {
            let aim = lack(self)?;
            if self.has_backlog() {
                self.collect(1);
                match self.next_chore() {
                    Some(chore) => return Some(chore),
                    None => continue,
                }
            }
            if let Step::Evicted(entry) = self.keeper.evict(aim, &mut self.surveyor)? {
                let entry = self.evicted(entry);
                return self.chore_on(entry);
            }
        }
    }

    /// Moves every idle entry to the backlog.
    pub(crate) fn evict_all(&mut self) {
        let mut claimed = Queue::new(Name::Claimed);
        self.poll(usize::MAX);
        self.keeper.evict_all(&mut self.surveyor, &mut claimed);
        while let Some(entry) = claimed.pop_front() {
            let entry = self.evicted(entry);
            self.backlog.add_claimed(entry);
        }
    }

    /// Ends a chore.
    #[inline]
    pub(crate) fn finish(&mut self, done: &Done) {
        let task = done.task();
        self.backlog.end(task);
        if task.deregisters {
            self.counters.failed_deregistrations += u64::from(done.has_failed());
            self.counters.note_peak();
            self.keeper.budget_mut().set_charged(task.entry, false);
            self.unpin(task.entry);
            self.free(task.entry);
        }
    }

    /// Whether any retired entry is waiting, in the backlog or on its way there.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.backlog.len() > 0 || !self.queued.is_empty() || self.index.has_queued()
    }

    pub(crate) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// What this cache alone has beyond its limits, once the chores under way have ended.
    pub(crate) fn surplus(&self) -> Option<Aim> {
        self.budget().own_lack(self.backlog.busy())
    }

    #[inline]
    fn chore(&self, task: Task) -> Option<Chore> {
        Some(Chore::new(task, self.backend.clone()?))
    }

    #[inline]
    fn evicted(&mut self, entry: &'static Entry) -> &'static Entry {
        self.unlist(entry);
        self.counters.evictions += u64::from(Profile::of(entry).uncached().is_none());
        entry
    }

    #[inline]
    fn unlist(&mut self, entry: &'static Entry) {
        self.writer.remove(self.index.table(), entry);
        self.keeper.dismiss(entry);
        self.to_sweep -= usize::from(Profile::of(entry).check().needs_sweeps());
    }

    #[inline]
    fn unpin(&mut self, entry: &Entry) {
        self.counters.pinned_bytes =
            self.counters.pinned_bytes.wrapping_sub(entry.range().len() as u64);
    }

    /// Takes back an entry that has no key, is out of the table, and that nobody else has.
    #[inline]
    fn free(&mut self, entry: &'static Entry) {
        self.surveyor.entry_ends(entry);
        entry.life().end();
        self.entries.give(entry);
        self.counters.registrations -= 1;
    }
}
