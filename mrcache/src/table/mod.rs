//! A radix table from addresses to entries. Reading takes no lock, and [`Table::walk`] is on the
//! event path: it does not allocate, wait or panic.
//!
//! An entry is put in every slot that its range tiles, at the highest level that fits, so a huge
//! entry takes few slots. Addresses wrap around the root, which is harmless because every reader
//! compares ranges. A slot holds a chain: links that each carry an entry, and then a last word
//! that is an entry or a child node.
//!
//! One writer at a time changes the table, each time by a single store. What it unlinks still
//! leads to the rest of its chain, and is reused only after the walks of that moment have ended.
//! A lookup is not waited for. It may stray into reused memory, which keeps its type, and then
//! finds nothing, or an entry that it goes on to check.

mod node;
mod writer;

pub(crate) use writer::Writer;

use crate::entry::Entry;
use crate::list::address;
use crate::sync::{BRANCH_BITS, GRANULE_BITS, LEAF_BITS};
use monitor_core::AddrRange;
use node::{Root, Slot, Span, View, Word};
use std::{mem, ptr};

/// All zeroes is the empty table.
#[derive(Default)]
pub(crate) struct Table {
    root: Root,
}

impl Table {
    /// The first entry at `addr`. Usually it is the only one.
    #[inline]
    pub(crate) fn first(&self, addr: usize) -> Option<&'static Entry> {
        let granule = addr >> GRANULE_BITS;
        let mut word = self.root.at(granule);
        if let Some(branch) = word.branch() {
            word = branch.at(granule);
        } else {
            std::hint::cold_path();
        }
        if word.entry().is_none() {
            std::hint::cold_path();
            word = word.leaf().map_or(word, |leaf| leaf.at(granule));
            if word.entry().is_none() {
                std::hint::cold_path();
                word = word.link()?.entry.get();
            }
        }
        word.entry()
    }

    /// An entry at `addr` that `accept` likes.
    #[inline]
    pub(crate) fn find(
        &self,
        addr: usize,
        accept: impl Fn(&Entry) -> bool,
    ) -> Option<&'static Entry> {
        let (mut node, mut found) = (self.root.view(), None);
        loop {
            let slot = node.slot(addr >> GRANULE_BITS);
            let last =
                slot.get().follow(|entry| found = found.or_else(|| accept(entry).then_some(entry)));
            match last.child() {
                Some(child) if found.is_none() => node = child,
                _ => return found,
            }
        }
    }

    /// Visits, perhaps more than once, every entry that overlaps `range` and is in the table
    /// throughout, and perhaps others. The caller is the writer, or one of its `Readers`.
    #[inline]
    pub(crate) fn walk(&self, range: AddrRange, mut visit: impl FnMut(&'static Entry)) {
        let mut previous = ptr::null_mut();
        let mut visit = |entry: &'static Entry| {
            if mem::replace(&mut previous, address(entry)) != address(entry) {
                visit(entry);
            }
        };
        if !self.is_clear(range) {
            let span = Span::of(range);
            walk(self.start_for(span), span, &mut visit);
        }
    }

    /// The root, or the one branch that has all of a span if nothing lies above it.
    #[inline]
    fn start_for(&self, span: Span) -> View<'_> {
        let root = self.root.view();
        let is_inside_one =
            (span.first ^ span.last) >> root.shift == 0 && !span.fills_slot_of(root);
        self.root
            .at(span.first)
            .branch()
            .filter(|_| is_inside_one)
            .map_or(root, |branch| branch.view())
    }

    /// Whether a look at a slot or two shows that a walk would meet nothing.
    #[inline]
    pub(crate) fn is_clear(&self, range: AddrRange) -> bool {
        if range.is_empty() {
            return true;
        }
        let (first, last) = (range.start() >> GRANULE_BITS, (range.end() - 1) >> GRANULE_BITS);
        let word = self.root.at(first);
        (first ^ last) >> (BRANCH_BITS + LEAF_BITS) == 0
            && word.branch().map_or(word == Word::EMPTY, |branch| {
                (last >> LEAF_BITS) - (first >> LEAF_BITS) < 2
                    && branch.at(first) == Word::EMPTY
                    && branch.at(last) == Word::EMPTY
            })
    }
}

fn walk(node: View<'_>, span: Span, visit: &mut impl FnMut(&'static Entry)) {
    for (slot, part) in node.parts(span) {
        let last = slot.get().follow(&mut *visit);
        if let Some(leaf) = last.leaf() {
            // Most slots are empty, or hold nothing but the entry of the slot before.
            let mut seen = Word::EMPTY;
            for word in leaf.view().run(part).iter().map(Slot::get) {
                if word != seen {
                    let last = word.follow(&mut *visit);
                    seen = if last == word { word } else { Word::EMPTY };
                }
            }
        } else if let Some(branch) = last.branch() {
            walk(branch.view(), part, visit);
        }
    }
}
