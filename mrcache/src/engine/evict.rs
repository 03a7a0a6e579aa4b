//! Making room: which idle entries go, and from which cache.

use crate::engine::ledger::Ledger;

use crate::engine::process::Process;
use crate::engine::reclaim::BATCH;
use crate::engine::store::Store;
use crate::index::entry::Entry;
use crate::registrar::Shortage;
use crate::watch::Check;
use monitor_core::AddrRange;
use std::sync::atomic::Ordering::SeqCst;

/// A miss that passes this many held entries in a row gives up, and is served uncached.
const PATIENCE: usize = 128;

/// Says whether evicting an entry would make the room that is wanted.
type Helps = fn(&Entry) -> bool;

impl Ledger {
    /// Retires at least `entries` idle entries and `bytes` bytes, if it can. One that has been
    /// hit since the hand last passed is spared for another round.
    fn evict(
        &mut self,
        store: &Store,
        entries: usize,
        bytes: usize,
        patience: usize,
        helps: Helps,
    ) -> (usize, usize) {
        let (mut count, mut freed, mut busy, mut useless) = (0, 0, 0, 0);
        store.index.blocks.report_hits(|entry| entry.details.used.set(true));
        self.surveys += 1;
        store.index.blocks.held().for_each(|entry| entry.details.surveyed.set(self.surveys));
        while (count < entries || freed < bytes)
            && busy < patience
            && busy + useless < self.ring.len
        {
            let Some(entry) = self.ring.turn() else { break };
            let (state, is_in_slot) = (entry.state(), entry.details.surveyed.get() == self.surveys);
            if !helps(entry) {
                useless += 1;
            } else if entry.details.used.take() {
                (busy, useless) = (0, 0);
            } else if !state.is_live() || state.has_holders() || is_in_slot {
                busy += 1;
            } else if entry.retire(AddrRange::ALL) {
                (count, freed, busy, useless) = (count + 1, freed + entry.range().len(), 0, 0);
                self.doom(store, entry);
            }
        }
        self.counters.evictions += count as u64;
        (count, freed)
    }
}

impl Store {
    /// Unpins what is retired or, if nothing is, evicts. Returns whether it found anything.
    fn shed(&'static self, entries: usize, bytes: usize, patience: usize, helps: Helps) -> bool {
        let _pass = self.passes.enter(); // From here on, closing waits for us.
        let mut ledger = self.lock();
        if ledger.closing {
            return false;
        }
        ledger.collect(self);
        let mut evicted = (0, 0);
        if ledger.doomed.len() == 0 && entries > 0 {
            // A pass costs a barrier, so a large cache evicts some more while it is at it.
            let batch = (ledger.kept.entries / 16).min(BATCH);
            evicted = ledger.evict(self, entries.max(batch), bytes, patience, helps);
        }
        let found = ledger.doomed.len() > 0;
        drop(ledger);
        if evicted.0 > 0 {
            tracing::debug!(entries = evicted.0, bytes = evicted.1, "evicted");
        }
        let _ = self.reclaim();
        found
    }

    /// Makes room under the limits. Returns whether it found anything to unpin.
    pub(crate) fn make_room(&'static self, excess_bytes: usize, is_shared: bool) -> bool {
        if !is_shared {
            return self.shed(1, excess_bytes, PATIENCE, |_| true);
        }
        let shared_bytes = |store: &&Store| {
            let ledger = store.lock();
            if ledger.limits.shared { ledger.kept.bytes } else { 0 }
        };
        let shed = |store: &'static Store| {
            shared_bytes(&store) > 0
                && store.shed(1, excess_bytes, PATIENCE, |entry| !entry.details.exempt.get())
        };
        self.process.stores().max_by_key(shared_bytes).is_some_and(shed)
            || self.process.stores().any(shed)
    }
}

impl Process {
    /// Unpins memory in every cache for a registrar that has run out: in round 0 what is retired,
    /// then idle entries, twice as many each round. Returns `false` when nothing is left to try,
    /// and nobody has unpinned anything since `unpins` was read.
    pub(crate) fn relieve(
        &self,
        shortage: Shortage,
        round: u32,
        bytes: usize,
        unpins: u64,
    ) -> bool {
        let helps: Helps = match shortage {
            Shortage::General => |_| true,
            Shortage::DeviceWindow => |entry| entry.state().check() == Check::Device,
        };
        let factor = if round == 0 { 0 } else { 1_usize << (round - 1).min(40) };
        let mut found = false;
        for store in self.stores() {
            found |= store.shed(factor, bytes.saturating_mul(factor), usize::MAX, helps);
            store.wait_for_passes();
        }
        round == 0 || found || self.unpins.load(SeqCst) != unpins
    }
}
