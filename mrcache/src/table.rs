//! A radix table from addresses to entries. [`Table::find`] and [`Table::walk`] take no lock,
//! and the latter is on the event path: it does not allocate, wait or panic.
//!
//! An entry is put in every slot that its range tiles, at the highest level that fits, so a huge
//! entry takes few slots. Addresses wrap around the root, which is harmless because every reader
//! compares ranges. A slot holds a chain: links that each carry an entry, and then a last word
//! that is an entry or a child node.
//!
//! One writer at a time changes the table, each time by a single store. What it unlinks still
//! leads to the rest of its chain, and is reused only after the walks of that moment have ended.
//! A lookup is not waited for. It may stray into reused memory, which keeps its type, and then
//! finds nothing, or an entry that it goes on to check.

use crate::entry::Entry;
use crate::list::{Linked, List, address};
use crate::pool::Pool;
use crate::sync::{AtomicPtr, AtomicUsize, FANOUT_BITS, GRANULE_BITS, LEVELS, ROOT_FANOUT};
use monitor_core::AddrRange;
use monitor_core::internal::{Grace, Readers};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, mem};

const FANOUT: usize = 1 << FANOUT_BITS;
const TOP: u32 = LEVELS - 1;
/// Addresses this far apart share their slots. A longer range is in all of them.
const REACH: usize = ROOT_FANOUT << (GRANULE_BITS + TOP * FANOUT_BITS);

const CHILD: usize = 1;
const ENTRY: usize = 2;
const LINK: usize = 4;

/// A tagged pointer to something that is never unmapped, or zero.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Word(usize);

enum Item {
    Empty,
    Entry(&'static Entry),
    Link(&'static Link),
    Child(&'static Node),
}

impl Word {
    const EMPTY: Self = Self(0);

    fn entry(entry: &'static Entry) -> Self {
        Self(address(entry) as usize + ENTRY)
    }

    fn child(node: &'static Node) -> Self {
        Self(address(node) as usize + CHILD)
    }

    #[inline]
    fn item(self) -> Item {
        // SAFETY: the tag names the type of the `&'static` that the word was made from.
        unsafe {
            match self.0 {
                word if word & CHILD != 0 => Item::Child(&*((word - CHILD) as *const Node)),
                word if word & ENTRY != 0 => Item::Entry(&*((word - ENTRY) as *const Entry)),
                word if word & LINK != 0 => Item::Link(&*((word - LINK) as *const Link)),
                _ => Item::Empty,
            }
        }
    }
}

#[derive(Default)]
struct Slot(AtomicUsize);

impl Slot {
    #[inline]
    fn get(&self) -> Word {
        Word(self.0.load(Acquire))
    }

    #[inline]
    fn set(&self, word: Word) {
        self.0.store(word.0, Release);
    }

    /// Calls `visit` on each entry of the chain, and returns the child at its end.
    #[inline]
    fn follow(&self, mut visit: impl FnMut(&'static Entry)) -> Option<&'static Node> {
        let mut word = self.get();
        loop {
            match word.item() {
                Item::Empty => return None,
                Item::Child(node) => return Some(node),
                Item::Entry(entry) => {
                    visit(entry);
                    return None;
                }
                Item::Link(link) => {
                    if let Item::Entry(entry) = link.entry.get().item() {
                        visit(entry);
                    }
                    word = link.rest.get();
                }
            }
        }
    }
}

#[derive(Default)]
struct Link {
    entry: Slot,
    rest: Slot,
    spare: AtomicPtr<Link>,
}

impl Linked for Link {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.spare
    }
}

#[repr(C, align(64))]
struct Node<const N: usize = FANOUT> {
    slots: [Slot; N],
    /// How many slots are not empty. Only the writer uses it.
    used: AtomicUsize,
    spare: AtomicPtr<Node>,
}

impl<const N: usize> Default for Node<N> {
    fn default() -> Self {
        Self {
            slots: std::array::from_fn(|_| Slot::default()),
            used: 0.into(),
            spare: AtomicPtr::default(),
        }
    }
}

impl Linked for Node {
    fn link(&self) -> &AtomicPtr<Self> {
        &self.spare
    }
}

impl<const N: usize> Node<N> {
    #[inline]
    fn slot(&self, level: u32, granule: usize) -> &Slot {
        &self.slots[granule >> (level * FANOUT_BITS) & (N - 1)]
    }

    fn add_used(&self, change: isize) {
        self.used.store(self.used.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }
}

/// A run of granules, both ends included.
#[derive(Clone, Copy)]
struct Span {
    first: usize,
    last: usize,
}

impl Span {
    /// `range` is not empty.
    #[inline]
    fn of(range: AddrRange) -> Self {
        let (start, end) =
            if range.len() < REACH { (range.start(), range.end()) } else { (0, REACH) };
        Self { first: start >> GRANULE_BITS, last: (end - 1) >> GRANULE_BITS }
    }

    /// The part of the span in each slot of `level` that it touches.
    #[inline]
    fn parts(self, level: u32) -> impl Iterator<Item = Self> {
        let shift = level * FANOUT_BITS;
        (self.first >> shift..(self.last >> shift) + 1).map(move |slot| Self {
            first: self.first.max(slot << shift),
            last: self.last.min(((slot + 1) << shift) - 1),
        })
    }

    fn fills_slot(self, level: u32) -> bool {
        self.last - self.first == (1 << (level * FANOUT_BITS)) - 1
    }
}

#[derive(Default)]
pub(crate) struct Table {
    root: Node<ROOT_FANOUT>,
}

impl Table {
    /// The entry at `addr`, in the usual case that there is just one.
    #[inline]
    pub(crate) fn sole(&self, addr: usize) -> Option<&'static Entry> {
        let granule = addr >> GRANULE_BITS;
        let mut word = self.root.slot(TOP, granule).get();
        for level in (0..TOP).rev() {
            let Item::Child(node) = word.item() else { break };
            word = node.slot(level, granule).get();
        }
        if let Item::Entry(entry) = word.item() { Some(entry) } else { None }
    }

    /// An entry at `addr` that `accept` likes.
    pub(crate) fn find(
        &self,
        addr: usize,
        accept: impl Fn(&Entry) -> bool,
    ) -> Option<&'static Entry> {
        let (granule, mut found) = (addr >> GRANULE_BITS, None);
        let mut slot = self.root.slot(TOP, granule);
        for level in (0..LEVELS).rev() {
            match slot.follow(|entry| found = found.or_else(|| accept(entry).then_some(entry))) {
                Some(child) if found.is_none() && level > 0 => {
                    slot = child.slot(level - 1, granule)
                }
                _ => break,
            }
        }
        found
    }

    /// Visits, perhaps more than once, every entry that overlaps `range` and is in the table
    /// throughout, and perhaps others. The caller is the writer, or one of its `Readers`.
    #[inline]
    pub(crate) fn walk(&self, range: AddrRange, mut visit: impl FnMut(&'static Entry)) {
        if range.is_empty() {
            return;
        }
        let mut previous = std::ptr::null_mut();
        let mut visit = |entry: &'static Entry| {
            if mem::replace(&mut previous, address(entry)) != address(entry) {
                visit(entry);
            }
        };
        self.root.walk(TOP, Span::of(range), &mut visit);
    }

    /// Whether the pages of a short range are plainly free of entries. The same rule holds for
    /// the caller as for [`walk`](Self::walk), which is slower.
    #[inline]
    pub(crate) fn is_clear(&self, range: AddrRange) -> bool {
        let (first, last) =
            (range.start() >> GRANULE_BITS, range.end().wrapping_sub(1) >> GRANULE_BITS);
        let mut word = self.root.slot(TOP, first).get();
        for level in (1..LEVELS).rev() {
            match word.item() {
                _ if (first ^ last) >> (level * FANOUT_BITS) != 0 => return false,
                Item::Child(leaf) if level == 1 => {
                    return (first..last + 1)
                        .all(|granule| leaf.slot(0, granule).get() == Word::EMPTY);
                }
                Item::Child(node) => word = node.slot(level - 1, first).get(),
                _ => break,
            }
        }
        word == Word::EMPTY
    }
}

impl<const N: usize> Node<N> {
    fn walk(&self, level: u32, span: Span, visit: &mut impl FnMut(&'static Entry)) {
        for part in span.parts(level) {
            if let Some(child) = self.slot(level, part.first).follow(&mut *visit)
                && level > 0
            {
                child.walk(level - 1, part, visit);
            }
        }
    }
}

#[derive(Default)]
struct Unlinked {
    nodes: List<Node>,
    links: List<Link>,
}

/// The right to change one table, and its spare parts.
#[derive(Default)]
pub(crate) struct Writer {
    nodes: Pool<Node>,
    links: Pool<Link>,
    recent: Unlinked,
    /// Unlinked before `grace` began.
    cooling: Unlinked,
    grace: Grace,
}

impl Writer {
    /// Adds an entry whose range is not empty.
    pub(crate) fn insert(&mut self, table: &Table, entry: &'static Entry) -> io::Result<()> {
        let result = self.insert_in(&table.root, TOP, Span::of(entry.range()), Word::entry(entry));
        result.inspect_err(|_| self.remove(table, entry))
    }

    pub(crate) fn remove(&mut self, table: &Table, entry: &'static Entry) {
        self.remove_in(&table.root, TOP, Span::of(entry.range()), Word::entry(entry));
    }

    /// Reuses the parts that no walker can still be looking at. It never waits.
    pub(crate) fn recycle(&mut self, walkers: &Readers) {
        let is_empty = |parts: &Unlinked| parts.nodes.len() + parts.links.len() == 0;
        if is_empty(&self.cooling) {
            (self.cooling, self.grace) = (mem::take(&mut self.recent), Grace::default());
        }
        if !is_empty(&self.cooling) && walkers.poll(&mut self.grace) {
            let parts = mem::take(&mut self.cooling);
            self.nodes.give_all(parts.nodes);
            self.links.give_all(parts.links);
        }
    }

    fn insert_in<const N: usize>(
        &mut self,
        node: &Node<N>,
        level: u32,
        span: Span,
        entry: Word,
    ) -> io::Result<()> {
        for part in span.parts(level) {
            let slot = node.slot(level, part.first);
            if !part.fills_slot(level) {
                let child = self.child(node, slot)?;
                self.insert_in(child, level - 1, part, entry)?;
            } else if slot.get() == Word::EMPTY {
                slot.set(entry);
                node.add_used(1);
            } else {
                slot.set(self.link(entry, slot.get())?);
            }
        }
        Ok(())
    }

    fn link(&mut self, entry: Word, rest: Word) -> io::Result<Word> {
        let link = self.links.take()?;
        link.entry.set(entry);
        link.rest.set(rest);
        Ok(Word(address(link) as usize + LINK))
    }

    /// The child at the end of the chain, which is made if there is none.
    fn child<const N: usize>(
        &mut self,
        node: &Node<N>,
        mut end: &Slot,
    ) -> io::Result<&'static Node> {
        while let Item::Link(link) = end.get().item() {
            end = &link.rest;
        }
        let last = end.get();
        if let Item::Child(child) = last.item() {
            return Ok(child);
        }
        let child = self.nodes.take()?;
        if last == Word::EMPTY {
            end.set(Word::child(child));
            node.add_used(1);
        } else {
            end.set(self.link(last, Word::child(child)).inspect_err(|_| self.nodes.give(child))?);
        }
        Ok(child)
    }

    fn remove_in<const N: usize>(&mut self, node: &Node<N>, level: u32, span: Span, entry: Word) {
        for part in span.parts(level) {
            let slot = node.slot(level, part.first);
            if part.fills_slot(level) {
                self.unchain(node, slot, entry);
            } else if let Some(child) = slot.follow(|_| {}) {
                self.remove_in(child, level - 1, part, entry);
                if child.used.load(Relaxed) == 0 {
                    self.unchain(node, slot, Word::child(child));
                    self.recent.nodes.push_back(child);
                }
            }
        }
    }

    /// Takes an entry or a child out of a chain, if it is there.
    #[inline]
    fn unchain<const N: usize>(&mut self, node: &Node<N>, mut slot: &Slot, word: Word) {
        if slot.get() == word {
            slot.set(Word::EMPTY);
            return node.add_used(-1);
        }
        while let Item::Link(link) = slot.get().item() {
            let (entry, rest) = (link.entry.get(), link.rest.get());
            if entry == word || rest == word {
                slot.set(if entry == word { rest } else { entry });
                return self.recent.links.push_back(link);
            }
            slot = &link.rest;
        }
    }
}
