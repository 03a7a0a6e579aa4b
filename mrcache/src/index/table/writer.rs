//! Changing the table.

use super::Table;
use super::hints::{Best, Fan};
use super::leaf::Leaf;
use super::node::Branch;
use super::span::Span;
use super::word::{Bucket, Joint, Word};
use crate::base::list::List;
use crate::base::pool::Pool;
use crate::base::sync::step;
use crate::index::entry::Entry;
use mrcache_process::{Grace, Readers};
use std::{io, mem};

/// The right to change one table, and its spare parts.
#[derive(Default)]
pub(crate) struct Writer {
    branches: Pool<Branch>,
    leaves: Pool<Leaf>,
    fans: Pool<Fan>,
    joints: Joints,
}

impl Writer {
    /// Adds an entry, whose range is not empty.
    #[inline]
    pub(crate) fn insert(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        self.insert_parts(table, entry).inspect_err(|_| self.remove(table, entry))
    }

    #[inline]
    fn insert_parts(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        let (root, word, joints) = (&table.root, Word::of(entry), &mut self.joints);
        for (bucket, part) in root.parts(Span::of(entry.range())) {
            if root.is_filled_by(part) {
                root.change(bucket, || joints.chain(bucket, word))?;
                continue;
            }
            let branch = match bucket.end().get().to::<Branch>() {
                Some(branch) => branch,
                None => root.change(bucket, || joints.add_branch(bucket, &mut self.branches))?,
            };
            for (bucket, part) in branch.node().parts(part) {
                if bucket.get() == Word::EMPTY {
                    branch.set_alone(bucket, part.first, word);
                    continue;
                } else if branch.node().is_filled_by(part) {
                    branch.node().change(bucket, || joints.chain(bucket, word))?;
                } else {
                    joints.chain(leaf_in(bucket, &mut self.leaves)?.open_way(part), word)?;
                }
                renew_hints(branch, bucket, part, &mut self.fans);
            }
        }
        Ok(())
    }

    /// Takes out as much of an entry as is in the table, and what that leaves empty.
    pub(crate) fn remove(&mut self, table: &Table, entry: &'static Entry) {
        let (root, word, joints) = (&table.root, Word::of(entry), &mut self.joints);
        for (bucket, part) in root.parts(Span::of(entry.range())) {
            if root.is_filled_by(part) {
                root.change(bucket, || joints.unchain(bucket, word));
                continue;
            }
            let Some(branch) = bucket.end().get().to::<Branch>() else { continue };
            for (bucket, part) in branch.node().parts(part) {
                if bucket.get() == word {
                    branch.set_alone(bucket, part.first, Word::EMPTY);
                    continue;
                }
                branch.node().change(bucket, || {
                    if !joints.unchain(bucket, word) {
                        joints.remove_from_leaf(bucket, part, word, &mut self.leaves);
                    }
                });
                renew_hints(branch, bucket, part, &mut self.fans);
            }
            if branch.node().is_empty() {
                root.change(bucket, || joints.unchain(bucket, Word::of(branch)));
                self.branches.give(branch);
            }
        }
    }

    /// Reuses the joints that no walker can still be looking at. It never waits.
    #[inline]
    pub(crate) fn recycle(&mut self, walkers: &Readers) {
        if self.joints.recent.len() + self.joints.cooling.len() > 0 {
            self.joints.recycle(walkers);
        }
    }
}

/// Follows a change to the `part` of an entry that lies in one bucket of a branch.
#[inline(never)]
fn renew_hints(branch: &Branch, bucket: &Bucket, part: Span, fans: &mut Pool<Fan>) {
    match bucket.get() {
        word if word == Word::EMPTY || word.to::<Entry>().is_some() => {
            branch.hints().set_whole(part.first, word, fans);
        }
        chain => branch.hints().set(&best_of(chain, part), fans),
    }
}

/// Weighs the entries of a chain and of its leaf.
#[inline(never)]
fn best_of(chain: Word, part: Span) -> Best {
    let mut best = Best::new(part.first);
    let mut consider = |entry: &'static Entry| {
        if entry.state().can_retire() {
            best.consider(entry);
        }
    };
    if let Some(leaf) = chain.follow(&mut consider).to::<Leaf>() {
        leaf.ways_in(Span::WHOLE).for_each(|(_, way)| _ = way.get().follow(&mut consider));
    }
    best
}

/// The leaf at the end of a chain that is not empty. A new one takes in the entry that was there.
fn leaf_in(bucket: &Bucket, pool: &mut Pool<Leaf>) -> io::Result<&'static Leaf> {
    let end = bucket.end();
    if let Some(leaf) = end.get().to::<Leaf>() {
        return Ok(leaf);
    }
    let leaf = pool.take()?;
    step!("leaf's first entry", leaf.open_way(Span::WHOLE).set(end.get()));
    end.set(Word::of(leaf));
    Ok(leaf)
}

/// Builds the chains.
#[derive(Default)]
struct Joints {
    free: Pool<Joint>,
    recent: List<Joint>,
    /// Taken out before `grace` began.
    cooling: List<Joint>,
    grace: Grace,
}

impl Joints {
    /// Puts an entry at the start of a chain.
    #[inline]
    fn chain(&mut self, bucket: &Bucket, entry: Word) -> io::Result<()> {
        let rest = bucket.get();
        bucket.set(if rest == Word::EMPTY { entry } else { self.joint(entry, rest)? });
        Ok(())
    }

    /// Puts a new branch at the end of a chain that has none.
    #[inline]
    fn add_branch(
        &mut self,
        bucket: &Bucket,
        pool: &mut Pool<Branch>,
    ) -> io::Result<&'static Branch> {
        let (end, branch) = (bucket.end(), pool.take()?);
        end.set(match end.get() {
            Word::EMPTY => Word::of(branch),
            last => self.joint(last, Word::of(branch)).inspect_err(|_| pool.give(branch))?,
        });
        Ok(branch)
    }

    #[inline(never)]
    fn remove_from_leaf(
        &mut self,
        bucket: &Bucket,
        part: Span,
        entry: Word,
        pool: &mut Pool<Leaf>,
    ) {
        let Some(leaf) = bucket.end().get().to::<Leaf>() else { return };
        if let Some((way, _)) = leaf.ways_in(part).find(|(_, way)| self.unchain(way, entry)) {
            leaf.close_way(way);
        }
        if step!("leaf's emptiness", leaf.is_empty(), else true) {
            self.unchain(bucket, Word::of(leaf));
            pool.give(leaf);
        }
    }

    #[inline(never)]
    fn joint(&mut self, entry: Word, rest: Word) -> io::Result<Word> {
        let joint = self.free.take()?;
        joint.entry().set(entry);
        joint.rest().set(rest);
        Ok(Word::of(joint))
    }

    /// Takes an entry or a child out of a chain, and returns whether it was there.
    #[inline]
    fn unchain(&mut self, bucket: &Bucket, word: Word) -> bool {
        let is_alone = bucket.get() == word;
        if is_alone {
            bucket.set(Word::EMPTY);
        }
        is_alone || self.take_out(bucket, word)
    }

    #[inline]
    fn take_out(&mut self, mut bucket: &Bucket, word: Word) -> bool {
        while let Some(joint) = bucket.get().to::<Joint>() {
            let (entry, rest) = (joint.entry().get(), joint.rest().get());
            if entry == word || rest == word {
                bucket.set(if entry == word { rest } else { entry });
                self.recent.push_back(joint);
                return true;
            }
            bucket = joint.rest();
        }
        false
    }

    #[inline(never)]
    fn recycle(&mut self, walkers: &Readers) {
        if self.cooling.len() == 0 {
            (self.cooling, self.grace) = (mem::take(&mut self.recent), Grace::default());
        }
        if step!("grace before reuse", walkers.poll(&mut self.grace), else true) {
            while let Some(joint) = self.cooling.pop_front() {
                self.free.give(joint);
            }
        }
    }
}
