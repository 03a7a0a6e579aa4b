//! Keeping a large buffer beyond the default limit on bytes, for as long as it is in use.
//!
//! The limit is there to bound what is idle, and a buffer that is sent again and again is not. Such
//! an entry is sampled over and over, and is evicted once no hit has shown for a few seconds. It
//! goes sooner if room is needed and no other entry is left to evict.

use super::budget::Victims;
use super::merge::Plan;
use super::{CacheState, order_of};
use crate::base::time::now;
use crate::index::Entry;

/// An entry beyond the limit is evicted when it has not been used for this long.
const IDLE_MS: u64 = 3000;

fn now_ms() -> u64 {
    now().as_millis() as u64
}

impl CacheState {
    /// Decides whether `plan`, for which the limit on bytes has no room, is kept beyond it.
    #[cold]
    pub(crate) fn may_go_beyond_limit(&mut self, plan: &Plan<'_>, cost: usize) -> bool {
        let order = &mut self.eviction_order[usize::from(plan.request.is_on_device())];
        let has_come_back = order.has_come_back(plan.fingerprint());
        let is_kept =
            self.budget.excess(cost) > 0 && self.budget.keeps_beyond_limit(cost, has_come_back);
        if is_kept && !plan.is_merge() && !(has_come_back && self.budget.fits_ceiling(cost)) {
            // The program may have moved on from the others. If not, they come back and stay too.
            for _ in 0..self.in_use.len() {
                self.in_use.pop_front().inspect(|other| self.evict_from_use(other));
            }
        }
        is_kept
    }

    /// What must go before such an entry is registered: those that have made way for it, and one
    /// more if the limit on entries has no room.
    pub(crate) fn lack_beyond_limit(&self) -> Option<Victims> {
        if self.backlog.len() > 0 { Some(Victims::Any) } else { self.budget.lack(1, 0) }
    }

    /// Takes in a charged entry that has just been used.
    pub(super) fn keep_while_in_use(&mut self, entry: &'static Entry) {
        entry.record().recency.used_at.set(now_ms());
        self.eviction_order[order_of(entry)].touch(entry);
        self.in_use.push_back(entry);
    }

    /// Looks at the next `most` entries, and moves those that have become idle to the backlog.
    #[inline]
    pub(super) fn expire_unused(&mut self, most: usize) {
        for _ in 0..most.min(self.in_use.len()) {
            let Some(entry) = self.in_use.pop_front() else { break };
            if entry.state().was_used() || self.scanner.is_known_held(entry) {
                self.scanner.sample(entry);
                self.keep_while_in_use(entry);
            } else if now_ms() < entry.record().recency.used_at.get() + IDLE_MS {
                self.in_use.push_back(entry);
            } else {
                self.evict_from_use(entry);
            }
        }
    }

    /// Takes out the entry that has been idle longest.
    pub(super) fn least_in_use(&mut self) -> Option<&'static Entry> {
        let last_use =
            |entry: &&Entry| (entry.state().was_used(), entry.record().recency.used_at.get());
        self.in_use.iter().min_by_key(last_use).inspect(|entry| _ = self.in_use.remove(entry))
    }

    fn evict_from_use(&mut self, entry: &'static Entry) {
        if self.evict_in_turn(entry) {
            self.backlog.add_claimed(entry);
        }
    }
}
