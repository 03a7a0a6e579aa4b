//! The entry that a hit tries first. A hint may be wrong at any time, so no protocol rests on one.
//!
//! Hints go by a request's first byte and by its *class*, which stands for its tag and its rights.
//! Of the entries that serve the class and contain that byte, the one that reaches farthest serves
//! every request that any of them can. So that one is the hint, even among small buffers that share
//! pages. A branch has hints only for the classes that its entries serve. For requests without a
//! tag they hang beside the root, so that such a hit need not read the branch.
//!
//! Most buckets of a branch have just one or two such entries, as where one buffer ends and the next
//! begins. A hit picks between two without a jump. Only a bucket with more has a fan, which has a
//! hint for each granule.

use super::chain::{Route, follow};
use super::fan::{Fan, WAYS};
use super::leaf::follow_with_leaf;
use super::node::Branch;
use super::span::Span;
use super::word::{Bucket, Pair, Tag, Target, Word};
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::pool::{Blank, Pool};
use crate::base::sync::{AtomicUsize, BRANCH_BITS, GRANULE_BITS, LEAF_BITS, ROOT_BITS, TAG_BITS};
use crate::index::entry::Entry;
use crate::terms::Access;
use std::sync::atomic::Ordering::Relaxed;
use std::{array, ptr};

const BUCKETS: usize = 1 << BRANCH_BITS;
const RIGHTS: usize = 16;
const TAGGED: usize = (1 << TAG_BITS) + RIGHTS;

/// Tags below 32 have a class of their own for each set of rights. Other tags share the same
/// classes at random, and where two meet on one buffer, one loses its hint.
#[inline(always)]
fn class_of(tag: u64, access: Access) -> usize {
    /// The high bit counts up, and the rest, which is of the golden ratio, mixes longer tags.
    const FACTOR: u64 = 1 << 59 | 0x9E37_79B9_7F4A_7C15 >> 10 | 1;
    (tag.wrapping_mul(FACTOR) >> (u64::BITS - TAG_BITS)) as usize + access.bits() as usize % RIGHTS
}

/// What a hit reads first: an entry that fills the branch, or else the hints of the class.
type First = Bucket;

/// The classes of one branch.
#[repr(C)]
pub(super) struct Classes {
    tagged: [First; TAGGED],
    /// Those with a tag come first.
    hints: [Link<Hints>; TAGGED + RIGHTS],
}

/// For each bucket of the root, a class for each set of rights. Only the pages in use are ever touched.
#[repr(align(128))]
pub(super) struct Untagged([First; RIGHTS << ROOT_BITS]);

/// One class of one branch.
struct Class<'a> {
    first: &'a First,
    hints: &'a Link<Hints>,
}

impl Default for Classes {
    fn default() -> Self {
        let tagged = array::from_fn(|_| First::default());
        Self { tagged, hints: array::from_fn(|_| Link::default()) }
    }
}

impl Default for Untagged {
    fn default() -> Self {
        Self(array::from_fn(|_| First::default()))
    }
}

/// An entry, a fan, or the empty word.
#[inline(always)]
fn hint_from(first: &First, addr: usize) -> Word {
    let first = first.get();
    let Some(hints) = first.to::<Hints>() else {
        std::hint::cold_path();
        return first;
    };
    hints.pair(addr >> GRANULE_BITS).at(addr)
}

impl Classes {
    #[inline(always)]
    pub(super) fn at(&self, addr: usize, tag: u64, access: Access) -> Word {
        hint_from(&self.tagged[class_of(tag, access)], addr)
    }
}

impl Untagged {
    #[inline(always)]
    fn first(&self, granule: usize, access: Access) -> &First {
        let row = (granule >> (BRANCH_BITS + LEAF_BITS)) * RIGHTS % self.0.len();
        &self.0[row | class_of(0, access)]
    }

    #[inline(always)]
    pub(super) fn at(&self, addr: usize, access: Access) -> Word {
        hint_from(self.first(addr >> GRANULE_BITS, access), addr)
    }

    /// Follows the coming or the going of an entry that has a bucket of the root to itself.
    #[inline(never)]
    pub(super) fn set_lone(&self, span: Span, entry: &Entry, word: Word) {
        let served = entry.record().served().members().filter(|_| entry.record().tag() == 0);
        served.for_each(|access| self.first(span.first, access).set(word));
    }

    /// Each class that `entry` serves in the branch that has `span`.
    #[inline]
    fn classes_of<'a>(
        &'a self,
        entry: &Entry,
        branch: &'a Branch,
        span: Span,
    ) -> impl Iterator<Item = (Class<'a>, Access)> {
        let (tag, Classes { tagged, hints }) = (entry.record().tag(), branch.classes());
        entry.record().served().members().map(move |access| {
            let (first, at) = match (tag, class_of(tag, access)) {
                (0, at) => (self.first(span.first, access), TAGGED + at),
                (_, at) => (&tagged[at], at),
            };
            (Class { first, hints: &hints[at] }, access)
        })
    }
}

impl Class<'_> {
    #[inline]
    fn set_hints(&self, hints: Option<&'static Hints>) {
        self.hints.store(hints, Relaxed);
        self.set_filler(self.first.get().to());
    }

    #[inline]
    fn set_filler(&self, entry: Option<&'static Entry>) {
        let hints = || self.hints.load(Relaxed).map_or(Word::EMPTY, Word::of);
        self.first.set(entry.map_or_else(hints, Word::of));
    }
}

/// The hints of one class in one branch.
#[repr(C, align(64))]
struct Hints {
    pairs: [Pair; BUCKETS],
    /// How many pairs are not empty. Only the writer uses it.
    used: AtomicUsize,
    spare: Link<Self>,
}

impl Default for Hints {
    fn default() -> Self {
        Self { pairs: array::from_fn(|_| Pair::default()), used: 0.into(), spare: Link::default() }
    }
}

impl Hints {
    #[inline(always)]
    fn pair(&self, granule: usize) -> &Pair {
        &self.pairs[(granule >> LEAF_BITS) % BUCKETS]
    }
}

#[expect(unsafe_code)]
// SAFETY: the tag has its name, and it is aligned to 64 bytes.
unsafe impl Target for Hints {
    const TAG: Tag = Tag::Hints;
}

#[expect(unsafe_code)]
// SAFETY: it has only atomics.
unsafe impl Blank for Hints {}

impl Linked for Hints {
    fn link(&self) -> &Link<Self> {
        &self.spare
    }
}

/// Keeps the hints up with the entries, and has their spare parts. Each method follows the change
/// to the branch. Where there is no memory, hints are left out.
#[derive(Default)]
pub(super) struct HintWriter {
    hints: Pool<Hints>,
    fans: Pool<Fan>,
}

impl HintWriter {
    /// `span` is the entry's part of the branch.
    #[inline]
    pub(super) fn add(
        &mut self,
        branch: &Branch,
        untagged: &Untagged,
        span: Span,
        entry: &'static Entry,
    ) {
        for (class, access) in untagged.classes_of(entry, branch, span) {
            if class.hints.load(Relaxed).is_none() {
                class.set_hints(self.hints.take().ok());
            }
            let Some(hints) = class.hints.load(Relaxed) else { continue };
            let mut used = hints.used.load(Relaxed);
            for (bucket, part) in branch.node().parts(span) {
                let pair = hints.pair(part.first);
                let is_covered = |old: &Entry| entry.range().contains(old.range());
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
        untagged: &Untagged,
        span: Span,
        entry: &'static Entry,
    ) {
        let word = Word::of(entry);
        for (class, access) in untagged.classes_of(entry, branch, span) {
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

    /// For an entry that fills the branch, and has just come or gone.
    #[inline(never)]
    pub(super) fn renew_fillers(
        branch: &Branch,
        untagged: &Untagged,
        span: Span,
        changed: &'static Entry,
    ) {
        let tag = changed.record().tag();
        for (class, access) in untagged.classes_of(changed, branch, span) {
            let is_kept = |old: &&Entry| old.state().can_retire() && !ptr::eq(*old, changed);
            let mut best = class.first.get().to().filter(is_kept);
            follow(branch.fillers().get(), Route::to(tag), &mut |entry| {
                let is_farther = best.is_none_or(|best| entry.range().end() > best.range().end());
                if is_farther && could_be_hint(entry, tag, access) {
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

/// The entries that are hints in one bucket. One may come more than once.
#[inline]
fn hints_in(pair: &Pair) -> impl Iterator<Item = &'static Entry> {
    let (words, mut last) = (pair.words(), Word::EMPTY);
    let in_fan = words[1].to::<Fan>().into_iter().flat_map(Fan::words);
    let is_new = move |word: &Word| std::mem::replace(&mut last, *word) != *word;
    words.into_iter().chain(in_fan).filter(is_new).filter_map(Word::to)
}

/// For each granule of one bucket, the entry that reaches farthest of those considered so far.
struct Best {
    /// The bucket's first granule.
    base: usize,
    words: [Word; WAYS],
    ends: [usize; WAYS],
}

impl Best {
    /// No entries yet, for the bucket in which `part` lies.
    fn new(part: Span) -> Self {
        Self { base: part.first - part.first % WAYS, words: [Word::EMPTY; _], ends: [0; _] }
    }

    /// Of two entries that end together, the one that is considered first stays.
    #[inline]
    fn consider(&mut self, entry: &'static Entry) {
        let range = entry.range();
        let span = Span::of(range);
        for granule in span.first.max(self.base)..(span.last + 1).min(self.base + WAYS) {
            let at = granule % WAYS;
            if range.end() > self.ends[at] {
                (self.words[at], self.ends[at]) = (Word::of(entry), range.end());
            }
        }
    }
}
