//! A radix table from addresses to entries. Reading takes no lock, and [`Table::walk`] is on the
//! event path: it does not allocate, wait or panic.
//!
//! An entry is put in every bucket that its range fills, at the highest level that fits, so a huge
//! entry takes few buckets. At its ends it takes a branch's bucket too, if that is empty, and
//! otherwise shares it through a leaf. Addresses wrap around the root. None of that does harm,
//! because every reader compares ranges. A bucket of the root holds one entry or a branch, and any
//! other a chain.
//!
//! One writer at a time changes the table, each time by a single store. A joint that it takes out
//! still leads to the rest of its chain, and is reused only after the walks of that moment have
//! ended. A branch, a leaf or a fan goes only when it is empty, so a walk that is still in it has nothing
//! to miss, and it is reused at once. A lookup is not waited for. Any reader may stray into reused
//! memory, which keeps its type, and then finds nothing, or an entry that it goes on to check.

mod chain;
mod classes;
mod fan;
mod hints;
mod leaf;
mod node;
mod span;
mod word;
mod writer;

pub(crate) use writer::Writer;

use crate::base::sync::{BRANCH_BITS, GRANULE_BITS, LEAF_BITS};
use crate::index::entry::Entry;
use crate::terms::Access;
use chain::{Route, follow};
use classes::{UsualClasses, hint_from, is_usual};
use fan::Fan;
use leaf::follow_with_leaf;
use monitor_core::AddrRange;
use node::{Branch, Root};
use span::Span;
use std::hint::cold_path;
use word::Word;

/// All zeroes is the empty table.
#[derive(Default)]
pub(crate) struct Table {
    root: Root,
    usual: UsualClasses,
}

impl Table {
    /// The entry that is likeliest to serve a request that starts at `addr`.
    #[inline(always)]
    pub(super) fn hint(&self, addr: usize, tag: u64, access: Access) -> Option<&'static Entry> {
        // The usual case runs straight through, with no jump taken.
        let granule = addr >> GRANULE_BITS;
        let first = if is_usual(tag, access) {
            self.usual.first(granule, access).get()
        } else {
            if tag == 0 {
                cold_path();
            }
            let word = self.root.at(granule);
            word.to::<Branch>().map_or(word, |branch| branch.classes().first(tag, access).get())
        };
        let word = hint_from(first, addr);
        if let Some(entry) = word.to() {
            return Some(entry);
        }
        cold_path();
        word.to::<Fan>()?.way(granule).get().to()
    }

    /// An entry at `addr` that `accept` likes. It likes only those that serve the tag and the rights.
    #[inline]
    pub(super) fn find(
        &self,
        addr: usize,
        tag: u64,
        access: Access,
        accept: impl Fn(&'static Entry) -> bool,
    ) -> Option<&'static Entry> {
        let mut found = self.hint(addr, tag, access).filter(|it| accept(it));
        if found.is_none() {
            self.walk_tag(AddrRange::saturating(addr, 1), tag, |entry| {
                found = found.or_else(|| accept(entry).then_some(entry));
            });
        }
        found
    }

    /// Visits, perhaps more than once, every entry that overlaps `range` and is in the table
    /// throughout, and perhaps others. The caller is the writer, or one of its `Readers`.
    #[inline]
    pub(crate) fn walk(&self, range: AddrRange, visit: impl FnMut(&'static Entry)) {
        self.walk_along(range, Route::ALL, visit);
    }

    /// As [`walk`](Self::walk), but it passes over most of the entries that have another tag.
    #[inline]
    pub(crate) fn walk_tag(&self, range: AddrRange, tag: u64, visit: impl FnMut(&'static Entry)) {
        self.walk_along(range, Route::to(tag), visit);
    }

    #[inline(always)]
    fn walk_along(&self, range: AddrRange, route: Route, mut visit: impl FnMut(&'static Entry)) {
        if range.is_empty() {
            return;
        }
        for (bucket, span) in self.root.parts(Span::of(range)) {
            let word = bucket.get();
            let branch = word.to::<Branch>();
            follow(branch.map_or(word, |branch| branch.fillers().get()), route, &mut visit);
            let Some(branch) = branch else { continue };
            for (bucket, part) in branch.node().parts(span) {
                follow_with_leaf(bucket.get(), part, route, &mut visit);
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
                    && branch.fillers().get() == Word::EMPTY
                    && is_idle(branch.node().at(first))
                    && is_idle(branch.node().at(last))
            })
    }
}
