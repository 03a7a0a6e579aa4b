//! The entries that share a bucket. [`follow`] is on the event path: it does not allocate, lock,
//! wait or panic.
//!
//! A chain is joints that each carry an item, and then a last item, which may be a leaf. An entry
//! with a tag does not join a long chain. It goes into a fan there instead, whose buckets are chains
//! again, chosen by the tag. So one among many tags is added, found and removed in a few steps.

use super::fan::{Fan, WAYS};
use super::word::{Bucket, Tag, Target, Word};
use crate::base::arena::{Blank, FreeList};
use crate::base::link::Link;
use crate::base::list::{Linked, List};
use crate::base::sync::{LEAF_BITS, LONG_CHAIN, step};
use crate::index::entry::Entry;
use mrcache_process::{Grace, Readers};
use std::{io, iter, mem};

/// Fans nest this deep at most, which parts a million tags and bounds the stack of a walk.
const DEEPEST: u32 = 5;

/// Which buckets to enter in the fans of a chain.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The top bits choose the bucket. `None` takes them all.
    digits: Option<u64>,
    /// How many more fans deep it may go.
    fans: u32,
}

impl Route {
    pub(super) const ALL: Self = Self { digits: None, fans: DEEPEST };

    /// The way to the entries with this tag.
    #[inline]
    pub(super) fn to(tag: u64) -> Self {
        let digits = (tag ^ tag >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        Self { digits: Some(digits), fans: if tag == 0 { 0 } else { DEEPEST } }
    }

    /// The buckets to enter, each with the rest of the way.
    #[inline]
    fn through(self, fan: &Fan) -> impl Iterator<Item = (&Bucket, Self)> {
        let way = self.digits.map(|digits| (digits >> (u64::BITS - LEAF_BITS)) as usize);
        let ways = if self.fans == 0 { 0..0 } else { way.map_or(0..WAYS, |way| way..way + 1) };
        let digits = self.digits.map(|digits| digits << LEAF_BITS);
        ways.map(move |way| (fan.way(way), Self { digits, fans: self.fans - 1 }))
    }
}

/// Visits the entries along `route` in the chain that starts with `word`, and returns its last item.
#[inline(always)]
pub(super) fn follow(mut word: Word, route: Route, visit: &mut impl FnMut(&'static Entry)) -> Word {
    loop {
        let joint = word.to::<Joint>();
        let item = joint.map_or(word, |joint| joint.item.get());
        if let Some(entry) = item.to() {
            visit(entry);
        } else if let Some(fan) = item.to() {
            follow_fan(fan, route, visit);
        }
        let Some(joint) = joint else { return word };
        word = joint.rest.get();
    }
}

#[cold]
#[inline(never)]
fn follow_fan(fan: &Fan, route: Route, visit: &mut impl FnMut(&'static Entry)) {
    route.through(fan).for_each(|(bucket, route)| _ = follow(bucket.get(), route, visit));
}

/// The places of a chain's joints, and then of its last item. Only for the writer.
#[inline]
fn places(start: &Bucket) -> impl Iterator<Item = &Bucket> {
    iter::successors(Some(start), |place| place.get().to::<Joint>().map(|joint| &joint.rest))
}

#[inline]
fn item_at(place: &Bucket) -> Word {
    place.get().to::<Joint>().map_or(place.get(), |joint| joint.item.get())
}

/// The place of a chain's last item. Only for the writer.
#[inline]
pub(super) fn end(start: &Bucket) -> &Bucket {
    places(start).last().unwrap_or(start)
}

/// A part of a chain: one item, and the way to the rest.
#[derive(Default)]
#[repr(align(64))]
struct Joint {
    item: Bucket,
    rest: Bucket,
    spare: Link<Joint>,
}

#[expect(unsafe_code)]
// SAFETY: the tag has its name, and it is aligned to 64 bytes.
unsafe impl Target for Joint {
    const TAG: Tag = Tag::Joint;
}

#[expect(unsafe_code)]
// SAFETY: it has only atomics.
unsafe impl Blank for Joint {}

impl Linked for Joint {
    fn link(&self) -> &Link<Self> {
        &self.spare
    }
}

/// Builds the chains, and has their spare parts.
#[derive(Default)]
pub(super) struct Chains {
    fans: FreeList<Fan>,
    joints: FreeList<Joint>,
    recent: List<Joint>,
    /// Taken out before `grace` began.
    cooling: List<Joint>,
    grace: Grace,
}

impl Chains {
    /// Puts an entry in a chain.
    #[inline]
    pub(super) fn add(&mut self, start: &Bucket, entry: Word, route: Route) -> io::Result<()> {
        if route.fans == 0 { self.push(start, entry) } else { self.add_tagged(start, entry, route) }
    }

    #[inline(never)]
    fn add_tagged(&mut self, start: &Bucket, entry: Word, route: Route) -> io::Result<()> {
        let first_items = || places(start).take(LONG_CHAIN).map(item_at);
        let fan = match first_items().find_map(Word::to) {
            Some(fan) => fan,
            None if first_items().count() < LONG_CHAIN => return self.push(start, entry),
            None => {
                // Nothing can fail once it is in the chain, because its buckets are empty.
                let fan = self.fans.take()?;
                self.push(start, Word::of(fan)).inspect_err(|_| self.fans.give(fan))?;
                fan
            }
        };
        route.through(fan).try_for_each(|(bucket, route)| self.add(bucket, entry, route))
    }

    #[inline]
    fn push(&mut self, start: &Bucket, item: Word) -> io::Result<()> {
        let rest = start.get();
        start.set(if rest == Word::EMPTY { item } else { self.joint(item, rest)? });
        Ok(())
    }

    #[inline(never)]
    fn joint(&mut self, item: Word, rest: Word) -> io::Result<Word> {
        let joint = self.joints.take()?;
        joint.item.set(item);
        joint.rest.set(rest);
        Ok(Word::of(joint))
    }

    /// Takes an item out of a chain, and returns whether it was there.
    #[inline]
    pub(super) fn remove(&mut self, start: &Bucket, item: Word, route: Route) -> bool {
        self.take_out(start, item) || route.fans > 0 && self.remove_from_fans(start, item, route)
    }

    #[inline(never)]
    fn remove_from_fans(&mut self, start: &Bucket, entry: Word, route: Route) -> bool {
        let mut fans = places(start).filter_map(|place| item_at(place).to::<Fan>());
        let has_had = |fan: &&Fan| route.through(fan).any(|(at, on)| self.remove(at, entry, on));
        let Some(fan) = fans.find(has_had) else { return false };
        if step!("fan's emptiness", fan.words().all(|word| word == Word::EMPTY), else true) {
            self.take_out(start, Word::of(fan));
            self.fans.give(fan);
        }
        true
    }

    #[inline]
    fn take_out(&mut self, start: &Bucket, word: Word) -> bool {
        if start.get() == word {
            start.set(Word::EMPTY);
            return true;
        }
        for place in places(start) {
            let Some(joint) = place.get().to::<Joint>() else { break };
            let (item, rest) = (joint.item.get(), joint.rest.get());
            if item == word || rest == word {
                place.set(if item == word { rest } else { item });
                self.recent.push_back(joint);
                return true;
            }
        }
        false
    }

    /// Reuses the joints that no walker can still be looking at. It never waits.
    #[inline]
    pub(super) fn recycle(&mut self, walkers: &Readers) {
        if self.recent.len() + self.cooling.len() > 0 {
            self.recycle_some(walkers);
        }
    }

    #[inline(never)]
    fn recycle_some(&mut self, walkers: &Readers) {
        if self.cooling.len() == 0 {
            (self.cooling, self.grace) = (mem::take(&mut self.recent), Grace::default());
        }
        if step!("grace before reuse", walkers.poll(&mut self.grace), else true) {
            while let Some(joint) = self.cooling.pop_front() {
                self.joints.give(joint);
            }
        }
    }
}
