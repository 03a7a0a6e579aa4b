//! A radix table from addresses to entries. Reading takes no lock, and [`Table::walk`] is on the
//! event path: it does not allocate, wait or panic.
//!
//! An entry is put in every bucket that its range fills, at the highest level that fits, so a huge
//! entry takes few buckets. At its ends it takes a branch's bucket too, if that is empty, and
//! otherwise shares it through a leaf. Addresses wrap around the root. None of that does harm,
//! because every reader compares ranges. A bucket holds a chain: joints that each carry an entry,
//! and then a last word that is an entry, a branch or a leaf.
//!
//! One writer at a time changes the table, each time by a single store. A joint that it takes out
//! still leads to the rest of its chain, and is reused only after the walks of that moment have
//! ended. A branch or a leaf goes only when it is empty, so a walk that is still in it has nothing
//! to miss, and it is reused at once. A lookup is not waited for. Any reader may stray into reused
//! memory, which keeps its type, and then finds nothing, or an entry that it goes on to check.

mod hints;
mod leaf;
mod node;
mod span;
mod word;
mod writer;

pub(crate) use writer::Writer;

use crate::base::sync::{BRANCH_BITS, GRANULE_BITS, LEAF_BITS};
use crate::index::entry::Entry;
use hints::Fan;
use leaf::Leaf;
use monitor_core::AddrRange;
use node::{Branch, Root};
use span::Span;
use std::hint::cold_path;
use word::{Joint, Word};

/// All zeroes is the empty table.
#[derive(Default)]
pub(crate) struct Table {
    root: Root,
}

impl Table {
    /// The entry that is likeliest to serve a request that starts at `addr`.
    #[inline(always)]
    pub(super) fn hint(&self, addr: usize) -> Option<&'static Entry> {
        // The usual case runs straight through, with no jump taken.
        let mut word = self.root.at(addr >> GRANULE_BITS);
        match word.to::<Branch>() {
            Some(branch) => word = branch.hints().at(addr),
            None => cold_path(),
        }
        if let Some(entry) = word.to() {
            return Some(entry);
        }
        cold_path();
        match word.to::<Fan>() {
            Some(fan) => fan.at(addr).to(),
            None => word.to::<Joint>()?.entry().get().to(),
        }
    }

    /// An entry at `addr` that `accept` likes.
    #[inline]
    pub(super) fn find(
        &self,
        addr: usize,
        accept: impl Fn(&'static Entry) -> bool,
    ) -> Option<&'static Entry> {
        let (granule, mut found) = (addr >> GRANULE_BITS, self.hint(addr).filter(|it| accept(it)));
        if found.is_none() {
            self.walk_span(Span { first: granule, last: granule }, |entry| {
                found = found.or_else(|| accept(entry).then_some(entry));
            });
        }
        found
    }

    /// Visits, perhaps more than once, every entry that overlaps `range` and is in the table
    /// throughout, and perhaps others. The caller is the writer, or one of its `Readers`.
    #[inline]
    pub(crate) fn walk(&self, range: AddrRange, visit: impl FnMut(&'static Entry)) {
        if !range.is_empty() {
            self.walk_span(Span::of(range), visit);
        }
    }

    #[inline(always)]
    fn walk_span(&self, span: Span, mut visit: impl FnMut(&'static Entry)) {
        for (bucket, part) in self.root.parts(span) {
            let Some(branch) = bucket.get().follow(&mut visit).to::<Branch>() else { continue };
            for (bucket, part) in branch.node().parts(part) {
                let Some(leaf) = bucket.get().follow(&mut visit).to::<Leaf>() else { continue };
                for (_, way) in leaf.ways_in(part) {
                    way.get().follow(&mut visit);
                }
            }
        }
    }

    /// Whether a look at a bucket or two shows that a walk would meet no entry that `matters`.
    #[inline(always)]
    pub(crate) fn is_clear(&self, range: AddrRange, matters: impl Fn(&Entry) -> bool) -> bool {
        if range.is_empty() {
            return true;
        }
        let is_idle = |word: Word| {
            word == Word::EMPTY || word.to::<Entry>().is_some_and(|entry| !matters(entry))
        };
        let (first, last) = (range.start() >> GRANULE_BITS, (range.end() - 1) >> GRANULE_BITS);
        let word = self.root.at(first);
        (first ^ last) >> (BRANCH_BITS + LEAF_BITS) == 0
            && word.to::<Branch>().map_or(word == Word::EMPTY, |branch| {
                (last >> LEAF_BITS) - (first >> LEAF_BITS) < 2
                    && is_idle(branch.node().at(first))
                    && is_idle(branch.node().at(last))
            })
    }
}
