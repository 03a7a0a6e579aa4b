//! The record of which pages are private, anonymous and accessible. The hooks keep it up to date on
//! the event path, where they only change bits in leaves that exist already.
//!
//! Each page has two bits: that it is anonymous, and that it is accessible. The thread that maps,
//! unmaps or protects a range owns it for the length of the call, so its bits have one writer.
//!
//! A miss that finds no bits asks the kernel, and passes the answer to `learn`. That answer covers
//! whole mappings, parts of which another thread may replace meanwhile. So whoever maps anything
//! but anonymous memory first raises `VERSION` and then clears the bits, while `learn` first sets
//! the bits, and takes them back if `VERSION` has moved. Readers distrust what they read in between.
//! A `munmap` raises nothing, because wrong bits on a hole last only until something is mapped there.
//!
//! A leaf is never freed, because a hook may be using it. One that has become empty is given to
//! another region instead, so the record is no larger than the memory that was mapped at one time.

use crate::sys::scratch::Scratch;
use monitor_core::{AddrRange, Backing, KnownMappings};
use mrcache_process::generation;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};

/// The smallest page of any processor. A larger one simply has several pairs of bits.
const PAGE_SHIFT: u32 = 12;
const PAGES_IN_WORD: usize = 32;
/// A leaf covers one region of 1 GiB.
const REGION_SHIFT: u32 = 30;
const WORDS: usize = (1 << (REGION_SHIFT - PAGE_SHIFT)) / PAGES_IN_WORD;

const ANONYMOUS: u64 = 0x5555_5555_5555_5555;
const ACCESSIBLE: u64 = ANONYMOUS << 1;
const BOTH: u64 = ANONYMOUS | ACCESSIBLE;

struct Leaf {
    /// Its region, counted from 1 and shifted by `SETTER_BITS`, and how many threads are setting bits.
    state: AtomicUsize,
    words: [AtomicU64; WORDS],
}

const SETTER_BITS: u32 = 24;

/// A hash table by region. A place whose leaf has moved on keeps pointing to it, so a search ends
/// at the first empty place.
static PLACES: [AtomicPtr<Leaf>; 4096] = [const { AtomicPtr::new(null_mut()) }; _];
const PROBES: usize = 8;
/// Each leaf once, from the front.
static LEAVES: [AtomicPtr<Leaf>; 4096] = [const { AtomicPtr::new(null_mut()) }; _];
/// So many leaves are made before any is reused, and so many are looked at for each new region.
const KEPT: usize = 16;
const LOOKS: usize = 4;

static VERSION: AtomicU64 = AtomicU64::new(0);
/// This is odd while some bits may have to be taken back, or a leaf may move.
static LEARNING: AtomicU64 = AtomicU64::new(0);
/// Only one thread learns at a time, and this is the generation of its process.
static LEARNER: AtomicU64 = AtomicU64::new(0);

/// Records a new mapping, before its call returns.
#[inline(always)]
pub(super) fn mapped(pages: AddrRange, backing: Backing) {
    if backing == Backing::Anonymous {
        return set(pages, BOTH);
    }
    VERSION.fetch_add(1, SeqCst);
    clear(pages, BOTH);
    if backing == Backing::Reserved {
        set(pages, ANONYMOUS);
    }
}

/// Records that `pages` are about to be unmapped, while they are still the caller's.
#[inline(always)]
pub(super) fn unmapping(pages: AddrRange) {
    clear(pages, BOTH);
}

/// Records a change of protection.
pub(super) fn protected(pages: AddrRange, is_accessible: bool) {
    if is_accessible { set(pages, ACCESSIBLE) } else { clear(pages, ACCESSIBLE) }
}

/// Forgets everything, because some calls may have gone unheard.
pub(crate) fn forget() {
    mapped(AddrRange::ALL, Backing::Other);
}

/// The record, as a cache sees it.
pub(crate) struct Known;

impl KnownMappings for Known {
    #[inline]
    fn is_anonymous(&self, pages: AddrRange) -> bool {
        let before = LEARNING.load(Acquire);
        let is_set = regions(pages).all(|region| {
            let has = |word: &AtomicU64, mask: u64| word.load(Relaxed) & mask == mask;
            leaf(region).is_some_and(|leaf| leaf.all(region, pages, has))
        });
        fence(Acquire);
        is_set && before.is_multiple_of(2) && LEARNING.load(Relaxed) == before
    }

    fn version(&self) -> u64 {
        VERSION.load(SeqCst)
    }

    fn learn(&self, pages: AddrRange, backing: Backing, version: u64) {
        let ours = generation();
        if LEARNER.swap(ours, Acquire) == ours {
            return;
        }
        if !LEARNING.fetch_or(1, SeqCst).is_multiple_of(2) {
            forget(); // This process was forked while another thread was learning.
        }
        // Even other memory gets its leaves, so that the hooks can record what takes its place.
        regions(pages).for_each(|region| give_leaf(region, pages));
        let bits = match backing {
            Backing::Anonymous => BOTH,
            Backing::Reserved => ANONYMOUS,
            _ => 0,
        };
        if bits != 0 && VERSION.load(SeqCst) == version {
            fence(SeqCst);
            set(pages, bits);
            fence(SeqCst);
            if VERSION.load(SeqCst) != version {
                clear(pages, BOTH);
            }
        }
        LEARNING.fetch_add(1, Release);
        LEARNER.store(0, Release);
    }
}

/// A leaf cannot move while it counts a setter. Bits that are cleared in the wrong one are only forgotten.
fn set(pages: AddrRange, bits: u64) {
    for_each_leaf(pages, |leaf, region| {
        if leaf.state.fetch_add(1, SeqCst) >> SETTER_BITS == region + 1 {
            leaf.change(region, pages, |word, mask| match bits & mask {
                BOTH => word.store(BOTH, Relaxed),
                some => _ = word.fetch_or(some, Relaxed),
            });
        }
        leaf.state.fetch_sub(1, Release);
    });
}

/// It writes only where there is something to clear, so that untouched leaves stay untouched.
fn clear(pages: AddrRange, bits: u64) {
    for_each_leaf(pages, |leaf, region| {
        leaf.change(region, pages, |word, mask| match bits & mask {
            some if word.load(SeqCst) & some == 0 => {}
            BOTH => word.store(0, Relaxed),
            some => _ = word.fetch_and(!some, Relaxed),
        });
    });
}

#[inline(always)]
fn for_each_leaf(pages: AddrRange, visit: impl Fn(&Leaf, usize)) {
    if regions(pages).len() < LEAVES.len() {
        regions(pages).for_each(|region| leaf(region).into_iter().for_each(|it| visit(it, region)));
    } else {
        leaves().for_each(|leaf| leaf.region().into_iter().for_each(|region| visit(leaf, region)));
    }
}

impl Leaf {
    #[inline(always)]
    fn region(&self) -> Option<usize> {
        (self.state.load(SeqCst) >> SETTER_BITS).checked_sub(1)
    }

    /// Takes the leaf from its region, if it has no bits and is not about to get any.
    fn vacate(&self) -> bool {
        let is_empty = || self.words.iter().all(|word| word.load(Relaxed) == 0);
        let idle = self.state.load(SeqCst) >> SETTER_BITS << SETTER_BITS;
        let is_taken = is_empty() && self.state.compare_exchange(idle, 0, SeqCst, SeqCst).is_ok();
        if is_taken && !is_empty() {
            self.words.iter().for_each(|word| word.store(0, Relaxed));
        }
        is_taken
    }

    #[inline(always)]
    fn change(&self, region: usize, pages: AddrRange, apply: impl Fn(&AtomicU64, u64)) {
        self.all(region, pages, |word, mask| {
            apply(word, mask);
            true
        });
    }

    /// Whether `holds` is true of each word that has some of `pages`, given the mask of those.
    #[inline(always)]
    fn all(
        &self,
        region: usize,
        pages: AddrRange,
        holds: impl Fn(&AtomicU64, u64) -> bool,
    ) -> bool {
        let base = region << REGION_SHIFT;
        let offset = |addr: usize| addr.saturating_sub(base).min(1 << REGION_SHIFT);
        let first = offset(pages.start()) >> PAGE_SHIFT;
        let end = offset(pages.end()).div_ceil(1 << PAGE_SHIFT);
        let words = self.words.get(first / PAGES_IN_WORD..end.div_ceil(PAGES_IN_WORD));
        let (head, tail) = (first % PAGES_IN_WORD, end.wrapping_neg() % PAGES_IN_WORD);
        let (head, tail) = (BOTH << (2 * head), BOTH >> (2 * tail));
        match words.unwrap_or_default() {
            [] => true,
            [only] => holds(only, head & tail),
            [first, whole @ .., last] => {
                holds(first, head)
                    && whole.iter().all(|word| holds(word, BOTH))
                    && holds(last, tail)
            }
        }
    }
}

#[inline(always)]
fn regions(pages: AddrRange) -> std::ops::Range<usize> {
    pages.start() >> REGION_SHIFT..pages.end().div_ceil(1 << REGION_SHIFT)
}

/// Neighbouring regions get places far apart, so that a large heap makes no long run.
#[inline(always)]
fn places(region: usize) -> impl Iterator<Item = &'static AtomicPtr<Leaf>> {
    (0..PROBES).map(move |probe| &PLACES[(region * 1531 + probe) % PLACES.len()])
}

#[inline(always)]
fn at(place: &AtomicPtr<Leaf>) -> Option<&'static Leaf> {
    // SAFETY: null, or a leaf that is never unmapped.
    unsafe { place.load(SeqCst).as_ref() }
}

#[inline(always)]
fn leaf(region: usize) -> Option<&'static Leaf> {
    places(region).map_while(at).find(|leaf| leaf.region() == Some(region))
}

fn leaves() -> impl Iterator<Item = &'static Leaf> {
    LEAVES.iter().map_while(at)
}

/// This is for the one thread that is learning about `pages`. Without memory or a place, the region
/// just stays unknown.
fn give_leaf(region: usize, pages: AddrRange) {
    static NEXT_LOOK: AtomicUsize = AtomicUsize::new(0);
    let is_free = |place: &&AtomicPtr<Leaf>| {
        let owner = at(place).and_then(Leaf::region);
        owner.is_none_or(|owner| places(owner).all(|other| !std::ptr::eq(other, *place)))
    };
    let Some(place) = places(region).find(is_free).filter(|_| leaf(region).is_none()) else {
        return;
    };
    let count = LEAVES.partition_point(|place| at(place).is_some());
    let looks = if count < KEPT { 0 } else { LOOKS };
    let mut old = (0..looks).filter_map(|_| at(&LEAVES[NEXT_LOOK.fetch_add(1, Relaxed) % count]));
    let is_wanted = |leaf: &Leaf| leaf.region().is_some_and(|it| regions(pages).contains(&it));
    let new = || {
        let place = LEAVES.get(count)?;
        // A leaf is valid as zeroes.
        let memory = ManuallyDrop::new(Scratch::anonymous(size_of::<Leaf>()).ok()?);
        place.store(memory.range().start() as *mut Leaf, SeqCst);
        at(place)
    };
    if let Some(leaf) = old.find(|leaf| !is_wanted(leaf) && leaf.vacate()).or_else(new) {
        leaf.state.fetch_add((region + 1) << SETTER_BITS, SeqCst);
        place.store(std::ptr::from_ref(leaf).cast_mut(), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pages lie on both sides of a border between regions, where nothing is ever mapped.
    #[test]
    fn the_record_agrees_with_a_list_of_pages() {
        const COUNT: usize = 200;
        let base = (5 << 40) - ((COUNT / 2 + 3) << PAGE_SHIFT);
        let range = |span: &std::ops::Range<usize>| {
            AddrRange::saturating(base + (span.start << PAGE_SHIFT), span.len() << PAGE_SHIFT)
        };
        testkit::isolated(|| {
            Known.learn(range(&(0..COUNT)), Backing::Other, Known.version());
            let (mut random, mut list) = (fastrand::Rng::with_seed(1), [(false, false); COUNT]);
            let (mut known, mut unknown) = (0, 0);
            for _ in 0..20_000 {
                let start = random.usize(..COUNT);
                let span = start..random.usize(start + 1..=COUNT.min(start + 80));
                let (pages, listed) = (range(&span), &mut list[span]);
                let is_known = listed.iter().all(|page| *page == (true, true));
                assert_eq!(Known.is_anonymous(pages), is_known);
                *if is_known { &mut known } else { &mut unknown } += 1;
                match random.u8(..12) {
                    0 => (unmapping(pages), listed.fill((false, false))),
                    1 => (mapped(pages, Backing::Other), listed.fill((false, false))),
                    2 => (mapped(pages, Backing::Reserved), listed.fill((true, false))),
                    3 => (protected(pages, false), listed.iter_mut().for_each(|it| it.1 = false)),
                    4 => (protected(pages, true), listed.iter_mut().for_each(|it| it.1 = true)),
                    _ => (mapped(pages, Backing::Anonymous), listed.fill((true, true))),
                };
            }
            assert!(known > 1000 && unknown > 1000);
        });
    }

    #[test]
    fn ever_new_addresses_reuse_the_leaves_of_those_that_were_unmapped() {
        testkit::isolated(|| {
            let buffer =
                |nth: usize| AddrRange::saturating((5 << 40) + (nth << REGION_SHIFT), 1 << 20);
            for nth in 0..5000 {
                Known.learn(buffer(nth), Backing::Anonymous, Known.version());
                assert!(Known.is_anonymous(buffer(nth)));
                if nth % 1000 != 0 {
                    unmapping(buffer(nth));
                }
            }
            assert!(leaves().count() <= 2 * KEPT);
            assert!((0..5000).all(|nth| Known.is_anonymous(buffer(nth)) == (nth % 1000 == 0)));
        });
    }

    #[test]
    fn an_answer_from_before_another_mapping_was_made_is_not_learnt() {
        testkit::isolated(|| {
            let (pages, version) = (AddrRange::saturating(5 << 40, 1 << 20), Known.version());
            mapped(AddrRange::saturating(pages.start(), 4096), Backing::Other);
            Known.learn(pages, Backing::Anonymous, version);
            assert!(!Known.is_anonymous(pages));
            Known.learn(pages, Backing::Anonymous, Known.version());
            assert!(Known.is_anonymous(pages));
            forget();
            assert!(!Known.is_anonymous(pages));
        });
    }
}
