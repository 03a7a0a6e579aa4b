//! Keeping the live entries within the limits, which bound only what is idle.
//!
//! A release writes nothing shared, so the cache does not know which entries are held. It charges
//! them all, and sets one aside when eviction finds it held: the entry goes on serving requests, but
//! is neither charged nor looked at again. Its last counted holder reports its release. One that
//! only a slot holds is polled instead, by a look at that slot now and then.
//!
//! Evicting an entry that a slot may have held takes a barrier, which interrupts every core of the
//! job. In a large cache one barrier serves many evictions, and in any cache most cold entries are
//! sampled all their lives. Where that is not enough, new entries are sampled endlessly until the
//! barriers have been worked off.

use super::budget::Victims;
use super::calls::Task;
use super::queue::is_in_a_queue;
use super::replacement::Replacement;
use super::{CacheState, order_of};
use crate::index::{Entry, Sampling};

/// The slots are looked at once in this many evictions, and more often at first.
const PEEK_PERIOD: u64 = 1024;
/// Each barrier is worked off by this many evictions after its own.
const EVICTIONS_PER_BARRIER: u64 = 20;
/// With a greater debt than this, even the entries that stay in use are sampled endlessly.
const DEEP_DEBT: u64 = 8 * EVICTIONS_PER_BARRIER;

impl CacheState {
    /// For how long a new entry is sampled. One that always has been is evicted with no barrier.
    #[inline]
    pub(super) fn sampling(&self) -> Sampling {
        match self.eviction_order.iter().any(Replacement::is_steady) {
            _ if self.budget.keeps_nothing() => Sampling::Endless,
            true if self.barrier_debt > 0 => Sampling::Endless,
            true => Sampling::Brief,
            false => Sampling::Off,
        }
    }

    /// Gives a pending entry its place in the order of eviction. If there is no room for it, it is
    /// charged only at its release.
    #[inline]
    pub(super) fn line_up(&mut self, entry: &'static Entry, fingerprint: u64) {
        let order = &mut self.eviction_order[order_of(entry)];
        order.arrive(entry, fingerprint, &mut self.scanner);
        if !self.budget.charge_if_room(entry) {
            entry.life().ask_for_report();
        } else if entry.record().charge.is_beyond_limit.get() {
            self.keep_while_in_use(entry);
        } else {
            order.add(entry);
            order.overflow(self.budget.measure());
        }
    }

    /// The next task towards making room, for as long as the cache still `lack`s it. What is
    /// retired goes first, and then what is idle.
    #[inline]
    pub(crate) fn next_task_for_room(
        &mut self,
        lack: impl Fn(&Self) -> Option<Victims>,
    ) -> Option<Task> {
        loop {
            let victims = lack(self)?;
            if self.has_backlog() {
                self.collect(1);
                match self.next_task() {
                    Some(task) => return Some(task),
                    None => continue,
                }
            }
            // An entry that proves to be held is no longer charged, which may have made the room.
            let entry = self.next_victim(victims)?;
            if self.evict_in_turn(entry) {
                return Some(self.begin_task(entry, true));
            }
        }
    }

    /// Takes the next entry out of the order of eviction, if any that would help is charged.
    #[inline(always)]
    fn next_victim(&mut self, victims: Victims) -> Option<&'static Entry> {
        self.eviction_steps += 1;
        if self.eviction_steps.is_power_of_two() || self.eviction_steps.is_multiple_of(PEEK_PERIOD)
        {
            self.scanner.peek();
        }
        let weigh = |is_on_device: bool| match (
            self.eviction_order[usize::from(is_on_device)].len(),
            victims,
        ) {
            (0, _) => 0,
            (len, Victims::Any) => len,
            (_, Victims::Bytes) => self.budget.cost_on(is_on_device),
            (_, Victims::Devices) => is_on_device.into(),
        };
        let (on_host, on_devices) = (weigh(false), weigh(true));
        if on_host == 0 && on_devices == 0 {
            return (victims != Victims::Devices).then(|| self.least_in_use())?;
        }
        let order = &mut self.eviction_order[usize::from(on_devices > on_host)];
        order.next(self.budget.measure(), &mut self.scanner)
    }

    /// As [`evict`](Self::evict), and keeps the accounts of steady eviction.
    #[inline(always)]
    pub(super) fn evict_in_turn(&mut self, entry: &'static Entry) -> bool {
        let barriers = self.scanner.barriers();
        let is_evicted = self.evict(entry);
        self.barrier_debt = self.barrier_debt.saturating_sub(is_evicted.into());
        self.barrier_debt += (self.scanner.barriers() - barriers) * EVICTIONS_PER_BARRIER;
        let order = &mut self.eviction_order[order_of(entry)];
        order.allow_sampling_to_end(self.barrier_debt <= DEEP_DEBT);
        if is_evicted {
            order.evicted(entry);
        }
        is_evicted
    }

    /// Claims an entry that is in no queue and takes it out of the table, or sets it aside if it is
    /// held. A retired one is left for the backlog. On `true` the caller has it deregistered.
    #[inline]
    fn evict(&mut self, entry: &'static Entry) -> bool {
        let is_claimed = !self.scanner.is_known_held(entry) && self.scanner.claim_live(entry);
        if is_claimed {
            self.unlist(entry);
            self.counters.evictions += u64::from(entry.record().uncached.get().is_none());
        } else if entry.state().can_retire() {
            self.set_aside(entry);
        }
        is_claimed
    }

    /// Moves every idle entry to the backlog, with one scan for all.
    pub(crate) fn evict_all(&mut self) {
        self.poll(usize::MAX);
        let all = |state: &Self| {
            let [host, devices] = &state.eviction_order;
            host.iter().chain(devices.iter()).chain(state.in_use.iter())
        };
        all(self).for_each(|entry| self.scanner.sample(entry));
        self.scanner.settle(all(self));
        while let Some(entry) = all(self).next() {
            self.leave_queues(entry);
            if self.evict(entry) {
                self.backlog.add_claimed(entry);
            }
        }
    }

    /// What this cache alone has beyond its limits, once the tasks under way have ended.
    pub(crate) fn surplus(&self) -> Option<Victims> {
        self.budget.own_lack(self.backlog.running())
    }

    /// Takes an entry out of whichever of eviction's queues it is in. It stays charged if it was.
    #[inline]
    pub(super) fn leave_queues(&mut self, entry: &Entry) {
        if is_in_a_queue(entry) {
            self.eviction_order[order_of(entry)].remove(entry);
            _ = self.polled.remove(entry) || self.in_use.remove(entry);
        }
    }

    /// Stops charging an entry that is held, until its release.
    pub(super) fn set_aside(&mut self, entry: &'static Entry) {
        self.leave_queues(entry);
        self.budget.set_charged(entry, false);
        if !entry.life().ask_for_report() {
            self.polled.push_back(entry);
        }
    }

    /// Whether any entry will not report its release, or the end of its use.
    pub(crate) fn needs_polling(&self) -> bool {
        self.polled.len() + self.in_use.len() > 0
    }

    /// Takes back those of the next `most` polled entries that have been released, and looks at as
    /// many of those that are kept while they are in use.
    #[inline]
    pub(crate) fn poll(&mut self, most: usize) {
        self.expire_unused(most);
        for _ in 0..most.min(self.polled.len()) {
            let Some(entry) = self.polled.pop_front() else { break };
            if self.scanner.is_known_held(entry) {
                self.set_aside(entry);
            } else if self.take_back(entry) {
                self.backlog.add_claimed(entry);
            }
        }
    }

    /// Charges an entry that was set aside, now that it has been released. If the limits could never
    /// keep it, this evicts it instead of others, and returns `true`. A late call does nothing.
    pub(crate) fn take_back(&mut self, entry: &'static Entry) -> bool {
        let (state, charge) = (entry.state(), &entry.record().charge);
        if self.is_replaced(entry) {
            self.replace(entry);
            return false;
        }
        if !state.is_live()
            || state.will_report()
            || charge.is_charged.get()
            || is_in_a_queue(entry)
        {
            return false;
        }
        self.budget.set_charged(entry, true);
        if charge.is_beyond_limit.get() {
            self.keep_while_in_use(entry);
            return false;
        }
        if self.budget.could_keep(charge.cost.get()) {
            self.eviction_order[order_of(entry)].add(entry);
            return false;
        }
        // A holder who comes and goes between the claim and the setting aside would report nothing.
        self.evict(entry) || self.polled.remove(entry) && self.evict(entry)
    }

    /// Whether the entry is still live only because it was held when a newer one took its place.
    pub(crate) fn is_replaced(&self, entry: &Entry) -> bool {
        entry.state().is_live() && entry.record().credit.replacements.get() > 0
    }
}
