//! Changing the table.

use super::Table;
use super::chain::{Chains, Route, end};
use super::classes::UsualClasses;
use super::hints::HintWriter;
use super::leaf::Leaf;
use super::node::Branch;
use super::span::Span;
use super::word::{Bucket, Word};
use crate::base::arena::FreeList;
use crate::base::sync::step;
use crate::index::entry::Entry;
use mrcache_process::Readers;
use std::io;

/// The right to change one table, and its spare parts.
#[derive(Default)]
pub(crate) struct Writer {
    branches: FreeList<Branch>,
    leaves: FreeList<Leaf>,
    chains: Chains,
    hints: HintWriter,
}

impl Writer {
    /// Adds an entry, whose range is not empty.
    #[inline]
    pub(crate) fn insert(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        self.insert_parts(table, entry).inspect_err(|_| self.remove(table, entry))
    }

    #[inline]
    fn insert_parts(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        let (word, route) = (Word::of(entry), || Route::to(entry.record().tag()));
        let usual = &table.usual;
        for (bucket, span) in table.root.parts(Span::of(entry.range())) {
            let is_filled = table.root.is_filled_by(span);
            if is_filled && bucket.get() == Word::EMPTY {
                bucket.set(word);
                usual.set_lone(span, entry, word);
                continue;
            }
            let branch =
                bucket.get().to().map_or_else(|| self.add_branch(bucket, usual, span), Ok)?;
            if is_filled {
                self.chains.add(branch.fillers(), word, route())?;
                HintWriter::renew_fillers(branch, usual, span, entry);
                continue;
            }
            for (bucket, part) in branch.node().parts(span) {
                if bucket.get() == Word::EMPTY {
                    bucket.set(word);
                    branch.count_buckets(1);
                } else if branch.node().is_filled_by(part) {
                    self.chains.add(bucket, word, route())?;
                } else {
                    let way = leaf_in(bucket, &mut self.leaves)?.open_way(part);
                    self.chains.add(way, word, route())?;
                }
            }
            self.hints.add(branch, usual, span, entry);
        }
        Ok(())
    }

    /// Gives a bucket of the root a branch, which takes in the entry that was there.
    #[inline]
    fn add_branch(
        &mut self,
        bucket: &Bucket,
        usual: &UsualClasses,
        span: Span,
    ) -> io::Result<&'static Branch> {
        let branch = self.branches.take()?;
        if let Some(entry) = bucket.get().to() {
            step!("branch's first entry", branch.fillers().set(Word::of(entry)));
            HintWriter::renew_fillers(branch, usual, span, entry);
        }
        bucket.set(Word::of(branch));
        Ok(branch)
    }

    /// Takes out as much of an entry as is in the table, and what that leaves empty.
    pub(crate) fn remove(&mut self, table: &Table, entry: &'static Entry) {
        let (word, route) = (Word::of(entry), || Route::to(entry.record().tag()));
        let usual = &table.usual;
        for (bucket, span) in table.root.parts(Span::of(entry.range())) {
            let Some(branch) = bucket.get().to::<Branch>() else {
                if bucket.get() == word {
                    bucket.set(Word::EMPTY);
                    usual.set_lone(span, entry, Word::EMPTY);
                }
                continue;
            };
            if table.root.is_filled_by(span) {
                self.chains.remove(branch.fillers(), word, route());
                HintWriter::renew_fillers(branch, usual, span, entry);
            } else {
                for (bucket, part) in branch.node().parts(span) {
                    if bucket.get() == word {
                        bucket.set(Word::EMPTY);
                        branch.count_buckets(-1);
                    } else if bucket.get() != Word::EMPTY {
                        self.remove_from_shared(bucket, part, word, route());
                        branch.count_buckets(-isize::from(bucket.get() == Word::EMPTY));
                    }
                }
                self.hints.remove(branch, usual, span, entry);
            }
            if branch.is_empty() {
                bucket.set(Word::EMPTY);
                self.branches.give(branch);
            }
        }
    }

    #[inline(never)]
    fn remove_from_shared(&mut self, bucket: &Bucket, part: Span, entry: Word, route: Route) {
        if self.chains.remove(bucket, entry, route) {
            return;
        }
        let Some(leaf) = end(bucket).get().to::<Leaf>() else { return };
        let has_had = |(_, way): &(usize, &Bucket)| self.chains.remove(way, entry, route);
        if let Some((way, _)) = leaf.ways_in(part).find(has_had) {
            leaf.close_way(way);
        }
        if step!("leaf's emptiness", leaf.is_empty(), else true) {
            self.chains.remove(bucket, Word::of(leaf), route);
            self.leaves.give(leaf);
        }
    }

    /// Reuses the parts that no walker can still be looking at. It never waits.
    #[inline]
    pub(crate) fn recycle(&mut self, walkers: &Readers) {
        self.chains.recycle(walkers);
    }
}

/// The leaf at the end of a chain that is not empty. A new one takes in the item that was there.
fn leaf_in(bucket: &Bucket, leaves: &mut FreeList<Leaf>) -> io::Result<&'static Leaf> {
    let end = end(bucket);
    if let Some(leaf) = end.get().to::<Leaf>() {
        return Ok(leaf);
    }
    let leaf = leaves.take()?;
    step!("leaf's first entry", leaf.open_way(Span::WHOLE).set(end.get()));
    end.set(Word::of(leaf));
    Ok(leaf)
}
