//! The entry that a hit tries first. A hint may be wrong at any time, so no protocol rests on one.
//!
//! Hints go by a request's first byte and by its *class*, which stands for its tag and its rights.
//! Of the entries that serve the class and contain that byte, the one that reaches farthest serves
//! every request that any of them can. So that one is the hint, even among small buffers that share
//! pages, unless it needs a check and another does not. A branch has hints only for the classes that
//! its entries serve. Those of the *usual* classes, which have no tag and no atomic right, hang beside
//! the root, so that a hit in one of them need not read the branch.
//!
//! Most buckets of a branch have just one or two such entries, as where one buffer ends and the next
//! begins. A hit picks between two without a jump. Only a bucket with more has a fan, which has a
//! hint for each granule.

use super::span::Span;
use super::word::{Bucket, Pair, Tag, Target, Word};
use crate::base::arena::Blank;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::sync::{AtomicUsize, BRANCH_BITS, GRANULE_BITS, LEAF_BITS, ROOT_BITS, TAG_BITS};
use crate::index::entry::Entry;
use crate::terms::Access;
use std::array;
use std::sync::atomic::Ordering::Relaxed;

const BUCKETS: usize = 1 << BRANCH_BITS;
const RIGHTS: usize = 16;
const CLASSES: usize = (1 << TAG_BITS) + RIGHTS;
const USUAL: usize = Access::REMOTE_ATOMIC.bits() as usize;

#[inline(always)]
pub(super) fn is_usual(tag: u64, access: Access) -> bool {
    tag == 0 && (access.bits() as usize) < USUAL
}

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
    firsts: [First; CLASSES],
    /// Those of the usual classes come last.
    hints: [Link<Hints>; CLASSES + USUAL],
}

/// The usual classes of each bucket of the root. Only the pages in use are ever touched.
#[repr(align(128))]
pub(super) struct UsualClasses([First; USUAL << ROOT_BITS]);

/// One class of one branch.
pub(super) struct Class<'a> {
    pub(super) first: &'a First,
    pub(super) hints: &'a Link<Hints>,
}

impl Default for Classes {
    fn default() -> Self {
        let firsts = array::from_fn(|_| First::default());
        Self { firsts, hints: array::from_fn(|_| Link::default()) }
    }
}

impl Default for UsualClasses {
    fn default() -> Self {
        Self(array::from_fn(|_| First::default()))
    }
}

/// The entry, the fan or the empty word that a class has for `addr`, given its first word.
#[inline(always)]
pub(super) fn hint_from(first: Word, addr: usize) -> Word {
    let Some(hints) = first.to::<Hints>() else {
        std::hint::cold_path();
        return first;
    };
    hints.pair(addr >> GRANULE_BITS).at(addr)
}

impl Classes {
    #[inline(always)]
    pub(super) fn first(&self, tag: u64, access: Access) -> &First {
        &self.firsts[class_of(tag, access)]
    }
}

impl UsualClasses {
    #[inline(always)]
    pub(super) fn first(&self, granule: usize, access: Access) -> &First {
        let row = (granule >> (BRANCH_BITS + LEAF_BITS)) * USUAL % self.0.len();
        &self.0[row | (access.bits() as usize % USUAL)]
    }

    /// Follows the coming or the going of an entry that has a bucket of the root to itself.
    #[inline(never)]
    pub(super) fn set_lone(&self, span: Span, entry: &Entry, word: Word) {
        let (tag, served) = (entry.record().tag(), entry.record().served());
        for access in served.members().filter(|access| is_usual(tag, *access)) {
            self.first(span.first, access).set(word);
        }
    }

    /// Each class that `entry` serves in the branch that has `span`.
    #[inline]
    pub(super) fn classes_of<'a>(
        &'a self,
        entry: &Entry,
        of_branch: &'a Classes,
        span: Span,
    ) -> impl Iterator<Item = (Class<'a>, Access)> {
        let (tag, Classes { firsts, hints }) = (entry.record().tag(), of_branch);
        entry.record().served().members().map(move |access| {
            let (first, at) = match class_of(tag, access) {
                at if is_usual(tag, access) => (self.first(span.first, access), CLASSES + at),
                at => (&firsts[at], at),
            };
            (Class { first, hints: &hints[at] }, access)
        })
    }
}

impl Class<'_> {
    #[inline]
    pub(super) fn set_hints(&self, hints: Option<&'static Hints>) {
        self.hints.store(hints, Relaxed);
        self.set_filler(self.first.get().to());
    }

    #[inline]
    pub(super) fn set_filler(&self, entry: Option<&'static Entry>) {
        let hints = || self.hints.load(Relaxed).map_or(Word::EMPTY, Word::of);
        self.first.set(entry.map_or_else(hints, Word::of));
    }
}

/// The hints of one class in one branch.
#[repr(C, align(64))]
pub(super) struct Hints {
    pairs: [Pair; BUCKETS],
    /// How many pairs are not empty. Only the writer uses it.
    pub(super) used: AtomicUsize,
    spare: Link<Self>,
}

impl Default for Hints {
    fn default() -> Self {
        Self { pairs: array::from_fn(|_| Pair::default()), used: 0.into(), spare: Link::default() }
    }
}

impl Hints {
    #[inline(always)]
    pub(super) fn pair(&self, granule: usize) -> &Pair {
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
