//! Changing the table.

use super::Table;
use super::node::{Branch, Leaf, Link, Slot, Span, View, Word};
use crate::entry::Entry;
use crate::list::List;
use crate::pool::Pool;
use crate::sync::LEAF_BITS;
use monitor_core::internal::{Grace, Readers};
use std::{io, mem};

#[derive(Default)]
struct Unlinked {
    branches: List<Branch>,
    leaves: List<Leaf>,
    links: List<Link>,
}

impl Unlinked {
    fn is_empty(&self) -> bool {
        self.branches.len() + self.leaves.len() + self.links.len() == 0
    }
}

/// The right to change one table, and its spare parts.
#[derive(Default)]
pub(crate) struct Writer {
    branches: Pool<Branch>,
    leaves: Pool<Leaf>,
    links: Pool<Link>,
    recent: Unlinked,
    /// Unlinked before `grace` began.
    cooling: Unlinked,
    grace: Grace,
}

impl Writer {
    /// Adds an entry, whose range is not empty.
    #[inline]
    pub(crate) fn insert(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        let span = Span::of(entry.range());
        let result = self.insert_in(table.start_for(span), span, Word::of_entry(entry));
        result.inspect_err(|_| self.remove(table, entry))
    }

    #[inline]
    pub(crate) fn remove(&mut self, table: &Table, entry: &'static Entry) {
        let (span, word) = (Span::of(entry.range()), Word::of_entry(entry));
        let start = table.start_for(span);
        self.remove_in(start, span, word);
        if start.shift == LEAF_BITS && start.is_empty() {
            self.remove_in(table.root.view(), span, word); // The branch goes too.
        }
    }

    /// Reuses the parts that no walker can still be looking at. It never waits.
    #[inline]
    pub(crate) fn recycle(&mut self, walkers: &Readers) {
        if self.cooling.is_empty() {
            if self.recent.is_empty() {
                return;
            }
            (self.cooling, self.grace) = (mem::take(&mut self.recent), Grace::default());
        }
        if walkers.poll(&mut self.grace) {
            let parts = mem::take(&mut self.cooling);
            self.branches.give_all(parts.branches);
            self.leaves.give_all(parts.leaves);
            self.links.give_all(parts.links);
        }
    }

    fn insert_in(&mut self, node: View<'_>, span: Span, entry: Word) -> io::Result<()> {
        for (slot, part) in node.parts(span) {
            if part.fills_slot_of(node) {
                self.chain(node, slot, entry)?;
                continue;
            }
            let child = self.child(node, slot)?;
            if let Some(leaf) = child.leaf().map(Leaf::view) {
                leaf.run(part).iter().try_for_each(|slot| self.chain(leaf, slot, entry))?;
            } else if let Some(branch) = child.branch() {
                self.insert_in(branch.view(), part, entry)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn chain(&mut self, node: View<'_>, slot: &Slot, entry: Word) -> io::Result<()> {
        if slot.get() == Word::EMPTY {
            slot.set(entry);
            node.add_used(1);
        } else {
            slot.set(self.link(entry, slot.get())?);
        }
        Ok(())
    }

    fn link(&mut self, entry: Word, rest: Word) -> io::Result<Word> {
        let link = self.links.take()?;
        link.entry.set(entry);
        link.rest.set(rest);
        Ok(Word::of_link(link))
    }

    /// The child at the end of the chain, which is made if there is none.
    fn child(&mut self, node: View<'_>, mut end: &Slot) -> io::Result<Word> {
        while let Some(link) = end.get().link() {
            end = &link.rest;
        }
        let last = end.get();
        if last.child().is_some() {
            return Ok(last);
        }
        let child = match node.shift {
            LEAF_BITS => Word::of_leaf(self.leaves.take()?),
            _ => Word::of_branch(self.branches.take()?),
        };
        if last == Word::EMPTY {
            end.set(child);
            node.add_used(1);
        } else {
            end.set(self.link(last, child).inspect_err(|_| self.discard(child))?);
        }
        Ok(child)
    }

    fn remove_in(&mut self, node: View<'_>, span: Span, entry: Word) {
        for (slot, part) in node.parts(span) {
            if part.fills_slot_of(node) {
                self.unchain(node, slot, entry);
                continue;
            }
            let last = slot.get().follow(|_| {});
            if let Some(leaf) = last.leaf().map(Leaf::view) {
                leaf.run(part).iter().for_each(|slot| self.unchain(leaf, slot, entry));
            } else if let Some(branch) = last.branch() {
                self.remove_in(branch.view(), part, entry);
            }
            if last.child().is_some_and(View::is_empty) {
                self.unchain(node, slot, last);
                self.discard(last);
            }
        }
    }

    /// Takes an entry or a child out of a chain, if it is there.
    #[inline]
    fn unchain(&mut self, node: View<'_>, mut slot: &Slot, word: Word) {
        if slot.get() == word {
            slot.set(Word::EMPTY);
            return node.add_used(-1);
        }
        while let Some(link) = slot.get().link() {
            let (entry, rest) = (link.entry.get(), link.rest.get());
            if entry == word || rest == word {
                slot.set(if entry == word { rest } else { entry });
                return self.recent.links.push_back(link);
            }
            slot = &link.rest;
        }
    }

    fn discard(&mut self, child: Word) {
        if let Some(leaf) = child.leaf() {
            self.recent.leaves.push_back(leaf);
        } else if let Some(branch) = child.branch() {
            self.recent.branches.push_back(branch);
        }
    }
}
