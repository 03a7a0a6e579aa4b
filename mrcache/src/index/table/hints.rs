//! Choosing the hints, as entries come and go. `classes.rs` says what a hit expects of them.

use super::chain::{Route, follow};
use super::classes::{Hints, UsualClasses};
use super::fan::{Fan, WAYS};
use super::leaf::follow_with_leaf;
use super::node::Branch;
use super::span::Span;
use super::word::{Bucket, Pair, Word};
use crate::base::arena::FreeList;
use crate::base::sync::GRANULE_BITS;
use crate::index::entry::Entry;
use crate::terms::Access;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

/// Keeps the hints up with the entries, and has their spare parts. Each method follows the change
/// to the branch. Where there is no memory, hints are left out.
#[derive(Default)]
pub(super) struct HintWriter {
    hints: FreeList<Hints>,
    fans: FreeList<Fan>,
}

impl HintWriter {
    /// `span` is the entry's part of the branch.
    #[inline]
    pub(super) fn add(
        &mut self,
        branch: &Branch,
        usual: &UsualClasses,
        span: Span,
        entry: &'static Entry,
    ) {
        for (class, access) in usual.classes_of(entry, branch.classes(), span) {
            if class.hints.load(Relaxed).is_none() {
                class.set_hints(self.hints.take().ok());
            }
            let Some(hints) = class.hints.load(Relaxed) else { continue };
            let mut used = hints.used.load(Relaxed);
            for (bucket, part) in branch.node().parts(span) {
                let pair = hints.pair(part.first);
                let is_covered =
                    |old: &Entry| entry.range().contains(old.range()) && rank(entry) >= rank(old);
                match pair.words() {
                    [_, Word::EMPTY] => used += 1,
                    [Word::EMPTY, old] if old.to().is_some_and(is_covered) => {}
                    _ => {
                        self.renew(pair, bucket, part, entry, access, true);
                        used -= usize::from(pair.is_empty());
                        continue;
                    }
                }
                pair.replace_lone(Word::of(entry));
            }
            hints.used.store(used, Relaxed);
        }
    }

    #[inline]
    pub(super) fn remove(
        &mut self,
        branch: &Branch,
        usual: &UsualClasses,
        span: Span,
        entry: &'static Entry,
    ) {
        let word = Word::of(entry);
        for (class, access) in usual.classes_of(entry, branch.classes(), span) {
            let Some(hints) = class.hints.load(Relaxed) else { continue };
            let mut used = hints.used.load(Relaxed);
            for (bucket, part) in branch.node().parts(span) {
                let pair = hints.pair(part.first);
                if pair.words() == [Word::EMPTY, word] && bucket.get() == Word::EMPTY {
                    pair.replace_lone(Word::EMPTY);
                    used -= 1;
                } else if hints_in(pair).any(|hint| ptr::eq(hint, entry)) {
                    self.renew(pair, bucket, part, entry, access, false);
                    used -= usize::from(pair.is_empty());
                }
            }
            hints.used.store(used, Relaxed);
            if used == 0 {
                class.set_hints(None);
                self.hints.give(hints);
            }
        }
    }

    /// Chooses the hints of a bucket anew, now that `changed` has come or gone. The hints so far
    /// stand for all of its other entries, unless one of them is lost.
    #[inline(never)]
    fn renew(
        &mut self,
        pair: &Pair,
        bucket: &Bucket,
        part: Span,
        changed: &'static Entry,
        access: Access,
        has_come: bool,
    ) {
        let (mut best, mut is_any_lost, tag) = (Best::new(part), false, changed.record().tag());
        if has_come {
            best.consider(changed);
        }
        for hint in hints_in(pair) {
            match hint.state().can_retire() && !ptr::eq(hint, changed) {
                true => best.consider(hint),
                false => is_any_lost = true,
            }
        }
        if is_any_lost {
            follow_with_leaf(bucket.get(), Span::WHOLE, Route::to(tag), &mut |entry| {
                if could_be_hint(entry, tag, access) {
                    best.consider(entry);
                }
            });
        }
        self.set(pair, &best);
    }

    fn set(&mut self, pair: &Pair, best: &Best) {
        let mut filled = (0..).zip(best.words).filter(|(_, word)| *word != Word::EMPTY);
        let first = filled.next().map_or(Word::EMPTY, |(_, word)| word);
        let (split, second) = filled.find(|(_, word)| *word != first).unwrap_or((0, first));
        let (has_more, old) = (filled.any(|(_, word)| word != second), pair.words()[1].to());
        match has_more.then(|| old.or_else(|| self.fans.take().ok())).flatten() {
            Some(fan) => {
                (0..).zip(best.words).for_each(|(way, word)| fan.way(way).set(word));
                pair.set(Word::EMPTY, 0, Word::of(fan));
            }
            None => {
                pair.set(first, split << GRANULE_BITS, second);
                old.inspect(|old| self.fans.give(old));
            }
        }
    }

    /// For an entry that fills the branch, and has just come or gone. One that needs a check is no
    /// hint, because it would hide the branch's other entries.
    #[inline(never)]
    pub(super) fn renew_fillers(
        branch: &Branch,
        usual: &UsualClasses,
        span: Span,
        changed: &'static Entry,
    ) {
        let tag = changed.record().tag();
        for (class, access) in usual.classes_of(changed, branch.classes(), span) {
            let is_kept = |old: &&Entry| old.state().can_retire() && !ptr::eq(*old, changed);
            let mut best = class.first.get().to().filter(is_kept);
            follow(branch.fillers().get(), Route::to(tag), &mut |entry| {
                let is_farther = best.is_none_or(|best| entry.range().end() > best.range().end());
                if is_farther && !entry.state().needs_check() && could_be_hint(entry, tag, access) {
                    best = Some(entry);
                }
            });
            class.set_filler(best);
        }
    }
}

#[inline]
fn could_be_hint(entry: &Entry, tag: u64, access: Access) -> bool {
    let record = entry.record();
    entry.state().can_retire() && record.tag() == tag && record.served().has(access)
}

/// Greater for the better hint, and never 0. A check costs far more than a walk, so an entry that
/// needs none, such as a pool, goes before all that do.
#[inline]
fn rank(entry: &Entry) -> usize {
    entry.range().end() | usize::from(!entry.state().needs_check()) << (usize::BITS - 1)
}

/// The entries that are hints in one bucket. One may come more than once.
#[inline]
fn hints_in(pair: &Pair) -> impl Iterator<Item = &'static Entry> {
    let (words, mut last) = (pair.words(), Word::EMPTY);
    let in_fan = words[1].to::<Fan>().into_iter().flat_map(Fan::words);
    let is_new = move |word: &Word| std::mem::replace(&mut last, *word) != *word;
    words.into_iter().chain(in_fan).filter(is_new).filter_map(Word::to)
}

/// For each granule of one bucket, the entry of the highest rank of those considered so far.
struct Best {
    /// The bucket's first granule.
    base: usize,
    words: [Word; WAYS],
    ranks: [usize; WAYS],
}

impl Best {
    /// No entries yet, for the bucket in which `part` lies.
    fn new(part: Span) -> Self {
        Self { base: part.first - part.first % WAYS, words: [Word::EMPTY; _], ranks: [0; _] }
    }

    /// Of two entries of one rank, the one that is considered first stays.
    #[inline]
    fn consider(&mut self, entry: &'static Entry) {
        let (span, rank) = (Span::of(entry.range()), rank(entry));
        for granule in span.first.max(self.base)..(span.last + 1).min(self.base + WAYS) {
            let at = granule % WAYS;
            if rank > self.ranks[at] {
                (self.words[at], self.ranks[at]) = (Word::of(entry), rank);
            }
        }
    }
}
