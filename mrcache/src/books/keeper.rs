//! Keeping the live entries within the limits, which bound only what is idle.
//!
//! A release writes nothing shared, so the cache does not know which entries are held. It charges
//! them all, and *spares* one when eviction finds it held: the entry goes on serving requests, but
//! is neither charged nor looked at again. The last counted holder of a spared entry reports its
//! release. One that only a slot holds is *watched* instead, by a look at that slot now and then.
//!
//! Evicting an entry that has been warm takes a barrier, which interrupts every core of the job.
//! In a large cache one barrier serves many evictions, and in any cache most cold entries never get
//! warm. Where that is not enough, new entries are frozen until the barriers have been worked off.

use super::budget::{Aim, Budget, Charge, Limits};
use super::part::Part;
use super::queue::{Name, Queue, is_in_a_queue};
use super::replacement::Replacement;
use crate::index::{Entry, Surveyor, Warmth};

/// The slots are looked at once in this many evictions, and more often at first.
const GLANCE_PERIOD: u64 = 1024;

/// Each barrier is worked off by this many evictions after its own.
const EVICTIONS_PER_BARRIER: u64 = 20;
/// With a greater debt than this, even the entries that stay in use remain frozen.
const DEEP_DEBT: u64 = 8 * EVICTIONS_PER_BARRIER;

/// What a step of eviction has done.
pub(super) enum Step {
    /// It has claimed this entry.
    Evicted(&'static Entry),
    /// It has met an entry that is held or retired, and that may have made room.
    Passed,
}

pub(super) struct Keeper {
    budget: Budget,
    /// The charged live entries in host memory, and those on devices.
    queues: [Replacement; 2],
    watched: Queue,
    steps: u64,
    /// How many evictions must come before another barrier is due.
    debt: u64,
}

impl Keeper {
    pub(super) fn new(limits: Limits) -> Self {
        let (budget, watched) = (Budget::new(limits), Queue::new(Name::Watched));
        Self { budget, queues: Default::default(), watched, steps: 0, debt: 0 }
    }

    pub(super) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(super) fn budget_mut(&mut self) -> &mut Budget {
        &mut self.budget
    }

    /// How hits should hold a new entry. One that has never been warm is evicted with no barrier.
    #[inline]
    pub(super) fn warmth(&self) -> Warmth {
        match self.queues.iter().any(Replacement::is_steady) {
            _ if self.budget.keeps_nothing() => Warmth::Frozen,
            true if self.debt > 0 => Warmth::Frozen,
            true => Warmth::Chilled,
            false => Warmth::Warm,
        }
    }

    /// Starts to fetch what [`admit`](Self::admit) will read for a request in host memory.
    #[inline]
    pub(super) fn expect(&self, fingerprint: u64) {
        self.queues[0].expect(fingerprint);
    }

    /// Takes in a placeholder. If there is no room for it, it is spared until its release.
    #[inline]
    pub(super) fn admit(
        &mut self,
        entry: &'static Entry,
        fingerprint: u64,
        surveyor: &mut Surveyor,
    ) {
        self.queue_of(entry).arrive(entry, fingerprint, surveyor);
        if self.budget.charge_if_room(entry) {
            let measure = self.budget.measure();
            self.queue_of(entry).add(entry);
            self.queue_of(entry).overflow(measure);
        } else {
            entry.life().spare();
        }
    }

    /// Forgets an entry that is leaving the table. It stays charged if it was.
    #[inline]
    pub(super) fn dismiss(&mut self, entry: &Entry) {
        self.queue_of(entry).remove(entry);
        self.watched.remove(entry);
    }

    /// Changes the cost of a placeholder, which is then spared until its release.
    pub(super) fn reprice(&mut self, entry: &'static Entry, cost: usize) {
        self.set_aside(entry);
        self.budget.price(entry, cost);
    }

    /// Spares an entry that is held, wherever it is.
    pub(super) fn set_aside(&mut self, entry: &'static Entry) {
        self.dismiss(entry);
        self.spare(entry);
    }

    /// Takes a step towards making room. Returns `None` if no charged entry is left that would help.
    #[inline]
    pub(super) fn evict(&mut self, aim: Aim, surveyor: &mut Surveyor) -> Option<Step> {
        self.steps += 1;
        if self.steps.is_power_of_two() || self.steps.is_multiple_of(GLANCE_PERIOD) {
            surveyor.glance();
        }
        let weigh = |is_on_device: bool| match (self.queues[usize::from(is_on_device)].len(), aim) {
            (0, _) => 0,
            (len, Aim::Any) => len,
            (_, Aim::Bytes) => self.budget.cost_on(is_on_device),
            (_, Aim::Devices) => is_on_device.into(),
        };
        let is_on_device =
            [true, false].into_iter().filter(|it| weigh(*it) > 0).max_by_key(|it| weigh(*it))?;
        let entry = self.queues[usize::from(is_on_device)].next(self.budget.measure(), surveyor)?;
        let barriers = surveyor.barriers();
        let is_claimed = self.claim(entry, surveyor);
        self.debt = self.debt.saturating_sub(is_claimed.into());
        self.debt += (surveyor.barriers() - barriers) * EVICTIONS_PER_BARRIER;
        self.queues[usize::from(is_on_device)].allow_thawing(self.debt <= DEEP_DEBT);
        if !is_claimed {
            return Some(Step::Passed);
        }
        self.queue_of(entry).evicted(entry);
        Some(Step::Evicted(entry))
    }

    /// Claims every entry that is idle, with one survey for all, and moves them to `claimed`.
    pub(super) fn evict_all(&mut self, surveyor: &mut Surveyor, claimed: &mut Queue) {
        let all = |keeper: &Self| keeper.queues[0].iter().chain(keeper.queues[1].iter());
        all(self).for_each(|entry| surveyor.chill(entry));
        surveyor.settle(all(self));
        while let Some(entry) = all(self).next() {
            self.dismiss(entry);
            if self.claim(entry, surveyor) {
                claimed.push_back(entry);
            }
        }
    }

    pub(super) fn watched(&self) -> usize {
        self.watched.len()
    }

    /// Looks at the watched entry whose turn it is, and returns it if it has been released.
    #[inline]
    pub(super) fn poll(&mut self, surveyor: &Surveyor) -> Option<&'static Entry> {
        let entry = self.watched.pop_front()?;
        if surveyor.is_known_held(entry) {
            self.spare(entry);
            return None;
        }
        Some(entry)
    }

    /// Charges a spared entry again, now that it has been released. If the limits could never keep
    /// it, this claims it instead of making others go, and returns `true`. A late call does nothing.
    pub(super) fn take_back(&mut self, entry: &'static Entry, surveyor: &mut Surveyor) -> bool {
        let (state, charge) = (entry.state(), Charge::of(entry));
        if !state.is_live() || state.is_spared() || charge.is_charged() || is_in_a_queue(entry) {
            return false;
        }
        self.budget.set_charged(entry, true);
        if self.budget.could_keep(charge.cost()) {
            self.queue_of(entry).add(entry);
            return false;
        }
        // A holder who comes and goes between the claim and the sparing would report nothing.
        self.claim(entry, surveyor) || self.watched.remove(entry) && self.claim(entry, surveyor)
    }

    /// Claims an entry that is in no queue, or spares it if it is held. A retired one is left for
    /// the backlog.
    #[inline]
    fn claim(&mut self, entry: &'static Entry, surveyor: &mut Surveyor) -> bool {
        let is_claimed = !surveyor.is_known_held(entry) && surveyor.claim_live(entry);
        if !is_claimed && entry.state().can_retire() {
            self.spare(entry);
        }
        is_claimed
    }

    fn spare(&mut self, entry: &'static Entry) {
        self.budget.set_charged(entry, false);
        if !entry.life().spare() {
            self.watched.push_back(entry);
        }
    }

    #[inline]
    fn queue_of(&mut self, entry: &Entry) -> &mut Replacement {
        &mut self.queues[usize::from(Charge::of(entry).is_on_device())]
    }
}
