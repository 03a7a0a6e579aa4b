//! When a miss takes in the entries that it overlaps.
//!
//! Always merging would register a sliding window again and again, at quadratic cost. So each
//! miss earns credit, and a merge must pay for all of its bytes from the credit of the entries
//! that it replaces. The bytes ever registered therefore stay under five times the bytes of the
//! requests that missed.

use crate::Request;
use crate::engine::ledger::Ledger;
use crate::engine::store::Store;
use crate::index::entry::Entry;
use crate::watch::Check;
use monitor_core::AddrRange;

/// How many entries that stick out of a request are considered.
const CONSIDERED: usize = 16;

/// What to register.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) range: AddrRange,
    /// The entries that give the range its start and its end, where the request does not.
    pub(crate) merged: [Option<&'static Entry>; 2],
    /// The bytes of the entries that it replaces.
    pub(crate) replaces: usize,
}

impl Plan {
    pub(crate) fn is_merge(&self) -> bool {
        self.merged.iter().any(Option::is_some)
    }
}

/// A request on its way into the cache.
pub(crate) struct Wish {
    /// Rounded to pages.
    pub(crate) request: Request,
    /// The caller's own bytes.
    pub(crate) asked: AddrRange,
    pub(crate) check: Check,
    /// The store's count from before the pages were watched.
    pub(crate) upheavals: u64,
    /// The default limit on bytes is there for the host's memory and the lock limit, so it leaves
    /// out device memory that uses neither.
    pub(crate) is_exempt: bool,
}

impl Wish {
    /// What the miss earns. A small one costs more than its bytes, because the call has a price.
    pub(crate) fn credit(&self) -> usize {
        let len = self.request.range().len();
        len.saturating_add(len.saturating_mul(3).min(16 << 20))
    }

    /// Whether `entry` is of the same kind, and shares bytes that were really asked for, not just
    /// a boundary page. The caller has the store's lock.
    fn is_kin(&self, asked: AddrRange, entry: &Entry) -> bool {
        let state = entry.state();
        state.access() == self.request.access()
            && state.check() == self.check
            && entry.details.asked.get().overlaps(asked)
            && entry.details.origin.get().allocation() == self.request.origin().allocation()
    }
}

impl Ledger {
    /// Visits once each entry in the table that overlaps `range`.
    fn survey(&mut self, store: &Store, range: AddrRange, mut visit: impl FnMut(&'static Entry)) {
        self.surveys += 1;
        store.index.table.walk(range, |entry| {
            if entry.details.surveyed.replace(self.surveys) != self.surveys
                && entry.range().overlaps(range)
            {
                visit(entry);
            }
        });
    }

    /// Chooses the widest range that is paid for, or `None` if another thread is registering
    /// the same pages.
    #[inline]
    pub(crate) fn plan(&mut self, store: &Store, wish: &Wish, may_merge: bool) -> Option<Plan> {
        let own = wish.request.range();
        if store.index.table.is_clear(own, |_| true) {
            return Some(Plan { range: own, merged: [None; 2], replaces: 0 });
        }
        self.plan_among_others(store, wish, may_merge)
    }

    #[inline(never)]
    fn plan_among_others(&mut self, store: &Store, wish: &Wish, may_merge: bool) -> Option<Plan> {
        let own = wish.request.range();
        let (mut credit, mut inside, mut raced) = (wish.credit(), 0, false);
        let (mut outside, mut count) = ([None::<&'static Entry>; CONSIDERED], 0);
        self.survey(store, own, |entry| {
            let state = entry.state();
            if state.is_placeholder() {
                raced |= state.access() == wish.request.access() && entry.range().contains(own);
            } else if state.is_live() && wish.is_kin(wish.asked, entry) {
                if own.contains(entry.range()) {
                    credit = credit.saturating_add(entry.details.credit.get());
                    inside += entry.range().len();
                } else if may_merge && count < CONSIDERED {
                    outside[count] = Some(entry);
                    count += 1;
                }
            }
        });
        if raced {
            return None;
        }

        let mut best = Plan { range: own, merged: [None; 2], replaces: inside };
        let outside = || outside[..count].iter().flatten().copied();
        let lefts = outside().filter(|entry| entry.range().start() < own.start()).map(Some);
        for left in lefts.chain([None]) {
            let rights = outside().filter(|entry| entry.range().end() > own.end()).map(Some);
            for right in rights.chain([None]) {
                let range = [left, right]
                    .iter()
                    .flatten()
                    .fold(own, |range, entry| range.hull(entry.range()));
                let (mut credit, mut replaces) = (credit, inside);
                for entry in outside().filter(|entry| range.contains(entry.range())) {
                    credit = credit.saturating_add(entry.details.credit.get());
                    replaces += entry.range().len();
                }
                if range.len() > best.range.len()
                    && range.len() <= credit
                    && (wish.is_exempt || self.has_room_for(store, range.len(), replaces))
                {
                    best = Plan { range, merged: [left, right], replaces };
                }
            }
        }
        Some(best)
    }

    /// Retires the entries that a new live one replaces, and gives it what is left of their
    /// credit. If the registration failed, `entry` is `None` and the credit is simply spent, so
    /// that the next miss does not try the same.
    pub(crate) fn absorb(
        &mut self,
        store: &Store,
        wish: &Wish,
        plan: &Plan,
        entry: Option<&'static Entry>,
    ) {
        let (mut asked, mut credit) = (wish.asked, wish.credit());
        self.survey(store, plan.range, |old| {
            let is_new = entry.is_some_and(|entry| std::ptr::eq(entry, old));
            if !is_new
                && old.state().is_live()
                && plan.range.contains(old.range())
                && wish.is_kin(asked, old)
            {
                asked = asked.hull(old.details.asked.get());
                credit = credit.saturating_add(old.details.credit.take());
                if entry.is_some() {
                    store.index.retire(old, plan.range);
                }
            }
        });
        if let Some(entry) = entry {
            entry.details.asked.set(asked);
            entry.details.credit.set(credit.saturating_sub(if plan.is_merge() {
                plan.range.len()
            } else {
                0
            }));
            self.counters.merges += u64::from(plan.is_merge());
        }
    }
}
