//! Changing the table.

use super::Table;
use super::leaf::Leaf;
use super::node::{Branch, Link, Slot, Span, Word};
use crate::base::list::List;
use crate::base::pool::Pool;
use crate::index::entry::Entry;
use monitor_core::internal::{Grace, Readers};
use std::{io, mem};

/// The right to change one table, and its spare parts.
#[derive(Default)]
pub(crate) struct Writer {
    branches: Pool<Branch>,
    leaves: Pool<Leaf>,
    links: Links,
}

impl Writer {
    /// Adds an entry, whose range is not empty.
    #[inline]
    pub(crate) fn insert(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        self.insert_parts(table, entry).inspect_err(|_| self.remove(table, entry))
    }

    #[inline]
    fn insert_parts(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        let (root, word, links) = (&table.root, Word::of_entry(entry), &mut self.links);
        for (slot, part) in root.parts(Span::of(entry.range())) {
            if root.is_filled_by(part) {
                root.change(slot, || links.chain(slot, word))?;
                continue;
            }
            let branch = match slot.end().get().branch() {
                Some(branch) => branch,
                None => root.change(slot, || links.add_branch(slot, &mut self.branches))?,
            };
            for (slot, part) in branch.parts(part) {
                if slot.get() == Word::EMPTY || branch.is_filled_by(part) {
                    branch.change(slot, || links.chain(slot, word))?;
                } else {
                    links.chain(leaf_in(slot, &mut self.leaves)?.open_way(part), word)?;
                }
            }
        }
        Ok(())
    }

    /// Takes out as much of an entry as is in the table, and what that leaves empty.
    pub(crate) fn remove(&mut self, table: &Table, entry: &'static Entry) {
        let (root, word, links) = (&table.root, Word::of_entry(entry), &mut self.links);
        for (slot, part) in root.parts(Span::of(entry.range())) {
            if root.is_filled_by(part) {
                root.change(slot, || links.unchain(slot, word));
                continue;
            }
            let Some(branch) = slot.end().get().branch() else { continue };
            for (slot, part) in branch.parts(part) {
                branch.change(slot, || {
                    if !links.unchain(slot, word) {
                        links.remove_from_leaf(slot, part, word, &mut self.leaves);
                    }
                });
            }
            if branch.is_empty() {
                root.change(slot, || links.unchain(slot, Word::of_branch(branch)));
                self.branches.give(branch);
            }
        }
    }

    /// Reuses the links that no walker can still be looking at. It never waits.
    #[inline]
    pub(crate) fn recycle(&mut self, walkers: &Readers) {
        if self.links.recent.len() + self.links.cooling.len() > 0 {
            self.links.recycle(walkers);
        }
    }
}

/// The leaf at the end of a chain that is not empty. A new one takes in the entry that was there.
fn leaf_in(slot: &Slot, pool: &mut Pool<Leaf>) -> io::Result<&'static Leaf> {
    let end = slot.end();
    if let Some(leaf) = end.get().leaf() {
        return Ok(leaf);
    }
    let leaf = pool.take()?;
    leaf.open_way(Span { first: 0, last: usize::MAX }).set(end.get());
    end.set(Word::of_leaf(leaf));
    Ok(leaf)
}

/// Builds the chains.
#[derive(Default)]
struct Links {
    free: Pool<Link>,
    recent: List<Link>,
    /// Taken out before `grace` began.
    cooling: List<Link>,
    grace: Grace,
}

impl Links {
    /// Puts an entry at the start of a chain.
    #[inline]
    fn chain(&mut self, slot: &Slot, entry: Word) -> io::Result<()> {
        let rest = slot.get();
        slot.set(if rest == Word::EMPTY { entry } else { self.link(entry, rest)? });
        Ok(())
    }

    /// Puts a new branch at the end of a chain that has none.
    #[inline]
    fn add_branch(&mut self, slot: &Slot, pool: &mut Pool<Branch>) -> io::Result<&'static Branch> {
        let (end, branch) = (slot.end(), pool.take()?);
        end.set(match end.get() {
            Word::EMPTY => Word::of_branch(branch),
            last => self.link(last, Word::of_branch(branch)).inspect_err(|_| pool.give(branch))?,
        });
        Ok(branch)
    }

    #[inline(never)]
    fn remove_from_leaf(&mut self, slot: &Slot, part: Span, entry: Word, pool: &mut Pool<Leaf>) {
        let Some(leaf) = slot.end().get().leaf() else { return };
        if let Some((way, _)) = leaf.ways_in(part).find(|(_, way)| self.unchain(way, entry)) {
            leaf.close_way(way, part);
        }
        if leaf.is_empty() {
            self.unchain(slot, Word::of_leaf(leaf));
            pool.give(leaf);
        }
    }

    #[inline(never)]
    fn link(&mut self, entry: Word, rest: Word) -> io::Result<Word> {
        let link = self.free.take()?;
        link.entry.set(entry);
        link.rest.set(rest);
        Ok(Word::of_link(link))
    }

    /// Takes an entry or a child out of a chain, and returns whether it was there.
    #[inline]
    fn unchain(&mut self, slot: &Slot, word: Word) -> bool {
        let is_alone = slot.get() == word;
        if is_alone {
            slot.set(Word::EMPTY);
        }
        is_alone || self.unlink(slot, word)
    }

    #[inline]
    fn unlink(&mut self, mut slot: &Slot, word: Word) -> bool {
        while let Some(link) = slot.get().link() {
            let (entry, rest) = (link.entry.get(), link.rest.get());
            if entry == word || rest == word {
                slot.set(if entry == word { rest } else { entry });
                self.recent.push_back(link);
                return true;
            }
            slot = &link.rest;
        }
        false
    }

    #[inline(never)]
    fn recycle(&mut self, walkers: &Readers) {
        if self.cooling.len() == 0 {
            (self.cooling, self.grace) = (mem::take(&mut self.recent), Grace::default());
        }
        if walkers.poll(&mut self.grace) {
            while let Some(link) = self.cooling.pop_front() {
                self.free.give(link);
            }
        }
    }
}
