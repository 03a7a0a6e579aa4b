//! The entry that a hit tries first. A hint may be wrong at any time, so no protocol rests on one.
//!
//! Hints go by the first byte of a request. Of the entries that contain that byte, the one that
//! reaches farthest serves every request that any of them can, if their rights agree. So that one
//! is the hint, even among small buffers that share pages.
//!
//! Most buckets of a branch have just one or two such entries, as where one buffer ends and the next
//! begins. A hit picks between two without a jump. Only a bucket with more has a *fan*, which has a
//! hint for each granule.

use super::span::Span;
use super::word::{Bucket, Tag, Target, Word};
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::pool::{Blank, Pool};
use crate::base::sync::{AtomicU16, BRANCH_BITS, GRANULE_BITS, LEAF_BITS};
use crate::index::entry::Entry;
use std::array;
use std::hint::select_unpredictable;
use std::sync::atomic::Ordering::Relaxed;

const BUCKETS: usize = 1 << BRANCH_BITS;
const GRANULES: usize = 1 << LEAF_BITS;
const BUCKET_BITS: u32 = GRANULE_BITS + LEAF_BITS;
const _: () = assert!(BUCKET_BITS <= u16::BITS);

/// The hints of one branch.
#[repr(C)]
pub(super) struct Hints {
    /// For each bucket, the hint below its split and the hint from there on.
    pairs: [[Bucket; 2]; BUCKETS],
    /// For each bucket, an offset into its bytes.
    splits: [AtomicU16; BUCKETS],
}

impl Default for Hints {
    fn default() -> Self {
        Self { pairs: array::from_fn(|_| Default::default()), splits: array::from_fn(|_| 0.into()) }
    }
}

impl Hints {
    /// An entry, a fan, or the empty word.
    #[inline(always)]
    pub(super) fn at(&self, addr: usize) -> Word {
        let (bucket, offset) =
            ((addr >> BUCKET_BITS) % BUCKETS, (addr % (1 << BUCKET_BITS)) as u16);
        let ([below, above], split) = (&self.pairs[bucket], self.splits[bucket].load(Relaxed));
        select_unpredictable(offset < split, below.get(), above.get())
    }

    /// Makes one entry, or the empty word, the hint for the whole bucket in which `granule` lies.
    #[inline]
    pub(super) fn set_whole(&self, granule: usize, word: Word, fans: &mut Pool<Fan>) {
        self.set_pair(granule, [word; 2], 0, fans);
    }

    /// As [`set_whole`](Self::set_whole), for a bucket that has one hint or none, and so a split of 0.
    #[inline(always)]
    pub(super) fn replace_whole(&self, granule: usize, word: Word) {
        self.pairs[(granule >> LEAF_BITS) % BUCKETS][1].set(word);
    }

    /// Makes `best` the hints of its bucket. Without memory for a fan, some of them are left out.
    pub(super) fn set(&self, best: &Best, fans: &mut Pool<Fan>) {
        let mut filled = (0..).zip(best.words).filter(|(_, word)| *word != Word::EMPTY);
        let first = filled.next().map_or(Word::EMPTY, |(_, word)| word);
        let (split, second) = filled.find(|(_, word)| *word != first).unwrap_or((0, first));
        let has_more = filled.any(|(_, word)| word != second);
        let pair = &self.pairs[(best.base >> LEAF_BITS) % BUCKETS];
        match has_more.then(|| pair[0].get().to::<Fan>().or_else(|| fans.take().ok())).flatten() {
            Some(fan) => {
                fan.hints.iter().zip(best.words).for_each(|(bucket, word)| bucket.set(word));
                pair.iter().for_each(|bucket| bucket.set(Word::of(fan)));
            }
            None => self.set_pair(best.base, [first, second], split << GRANULE_BITS, fans),
        }
    }

    #[inline]
    fn set_pair(&self, granule: usize, words: [Word; 2], split: u16, fans: &mut Pool<Fan>) {
        let bucket = (granule >> LEAF_BITS) % BUCKETS;
        if let Some(fan) = self.pairs[bucket][0].get().to() {
            fans.give(fan);
        }
        self.pairs[bucket].iter().zip(words).for_each(|(bucket, word)| bucket.set(word));
        self.splits[bucket].store(split, Relaxed);
    }
}

/// For each granule of one bucket, the entry that reaches farthest of those considered so far.
pub(super) struct Best {
    /// The bucket's first granule.
    base: usize,
    words: [Word; GRANULES],
    ends: [usize; GRANULES],
}

impl Best {
    /// No entries yet, for the bucket in which `granule` lies.
    pub(super) fn new(granule: usize) -> Self {
        Self { base: granule - granule % GRANULES, words: [Word::EMPTY; _], ends: [0; _] }
    }

    /// Of two entries that end together, the one that is considered first stays.
    #[inline]
    pub(super) fn consider(&mut self, entry: &'static Entry) {
        let range = entry.range();
        let span = Span::of(range);
        for granule in span.first.max(self.base)..(span.last + 1).min(self.base + GRANULES) {
            let at = granule % GRANULES;
            if range.end() > self.ends[at] {
                (self.words[at], self.ends[at]) = (Word::of(entry), range.end());
            }
        }
    }
}

#[repr(C, align(32))]
pub(super) struct Fan {
    hints: [Bucket; GRANULES],
    spare: Link<Self>,
}

impl Fan {
    #[inline(always)]
    pub(super) fn at(&self, addr: usize) -> Word {
        self.hints[(addr >> GRANULE_BITS) % GRANULES].get()
    }
}

impl Default for Fan {
    fn default() -> Self {
        Self { hints: array::from_fn(|_| Bucket::default()), spare: Link::default() }
    }
}

#[expect(unsafe_code)]
// SAFETY: the tag has its name, and it is aligned to 32 bytes.
unsafe impl Target for Fan {
    const TAG: Tag = Tag::Fan;
}

#[expect(unsafe_code)]
// SAFETY: it has only atomics.
unsafe impl Blank for Fan {}

impl Linked for Fan {
    fn link(&self) -> &Link<Self> {
        &self.spare
    }
}
