//! The books as a whole: each entry's way from the pool to the table, the backlog and back.

mod arrivals;
mod departures;

pub(crate) use arrivals::Obstacle;

use crate::books::backlog::Backlog;
use crate::books::budget::{Budget, Limits};
use crate::books::calls::Backend;
use crate::books::keeper::Keeper;
use crate::books::merge::{Credit, Planner};
use crate::books::part::Part;
use crate::books::profile::Profile;
use crate::books::record::Entries;
use crate::index::{Entry, Index, Queued, Sighting, Surveyor, Writer};
use crate::terms::{Counters, Uncached};
use std::mem;
use std::sync::Arc;

/// What a cache opens its books with.
pub(crate) struct Terms {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) limits: Limits,
    pub(crate) rights_nest: bool,
    /// The length of the largest registration.
    pub(crate) largest: usize,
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
