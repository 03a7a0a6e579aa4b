//! The lock-free half of a cache: finding, invalidating and claiming entries.
//! [`Index::invalidate`] is on the event path: it does not allocate, lock, wait or panic.
//!
//! **Miss against event.** A miss publishes a placeholder, fences, and registers. An event
//! follows the change of pages, fences, and walks. So either the walk spoils the placeholder, or
//! the registration pins the new pages.
//!
//! **Merge against event.** Some events come only *before* their pages go. No caller asks for
//! such pages, but a merge could reach into them. So a merge publishes its placeholder, counts
//! itself, and then checks that the entries it takes in are live; and a walk repeats if the
//! count moved. Either the merge finds its neighbour retired, or a walk finds the placeholder.
//! No new merge begins while a walk repeats, so it soon ends.
#![allow(unsafe_code)]

pub(crate) mod entry;
pub(crate) mod hold;
pub(crate) mod table;

use crate::Access;
use crate::base::barrier;
use crate::base::list::{Linked, address};
use crate::base::sync::{AtomicPtr, AtomicUsize, SLOTS, fence, fence_after_rmw};
use crate::index::entry::{Entry, State};
use crate::index::hold::{Block, Blocks, Hold};
use crate::index::table::{Table, Writer};
use monitor_core::AddrRange;
use std::hint::cold_path;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::{io, iter, mem};

/// Hits read the table and the blocks, and the fields after them are written.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Index {
    pub(crate) table: Table,
    pub(crate) blocks: Blocks,
    changes: Changes,
}

#[derive(Default)]
#[repr(align(128))]
struct Changes {
    /// A stack of queued entries.
    queued: AtomicPtr<Entry>,
    merges: AtomicUsize,
    /// How many walks are repeating.
    repeating: AtomicUsize,
}

/// An entry that a reclaimer has taken off its list.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) entry: &'static Entry,
    /// The state to claim it from. After [`Index::claim`], set only if it was claimed.
    pub(crate) claim: Option<State>,
}

impl Index {
    /// Holds the entry that serves the request at once, if it is the first in its slot of the table
    /// and the thread's next slot is free. It may fail with a hold in hand.
    #[inline(always)]
    pub(crate) fn hold_first(
        &self,
        block: &'static Block,
        start: usize,
        len: usize,
        access: Access,
    ) -> Result<Hold, Option<Hold>> {
        // A buffer often shares its first and last page with its neighbours.
        let Some(entry) = self.table.first(start.wrapping_add(len / 2)) else {
            cold_path();
            return Err(None);
        };
        let Some(hold) = block.hold(block.expect(entry), entry, 1) else {
            cold_path();
            return Err(None);
        };
        if !entry.serves_at_once(start, len, access) {
            cold_path();
            return Err(Some(hold));
        }
        block.count_hit();
        Ok(hold)
    }

    /// Holds a live entry that serves the request, in a slot if the thread has one free.
    /// `give_up` is given each hold that came too late.
    pub(crate) fn hold(
        &self,
        block: Option<&'static Block>,
        range: AddrRange,
        access: Access,
        give_up: impl Fn(Hold),
    ) -> Option<(Hold, State)> {
        if self.table.is_clear(range, |entry| entry.state().is_live()) {
            return None;
        }
        // A second try finds the entry that a merge has just put in the place of the first.
        for _ in 0..2 {
            let entry =
                self.table.find(range.start(), |entry| entry.serves(range, access).is_some())?;
            let in_slot = block.and_then(|block| block.hold(block.expect(entry), entry, SLOTS));
            barrier::careful(); // The holder's, without `membarrier`.
            if let Some(hold) =
                in_slot.or_else(|| entry.hold_if_live().then(|| Hold::counted(entry)))
            {
                match entry.serves(range, access) {
                    Some(state) => return Some((hold, state)),
                    None => give_up(hold),
                }
            }
        }
        None
    }

    /// Puts a placeholder in the table. It may be wider than its request by the ranges of
    /// `merged`; if an event gets in the way of that, it stays out and this returns `false`.
    pub(crate) fn publish(
        &self,
        writer: &mut Writer,
        entry: &'static Entry,
        merged: [Option<&'static Entry>; 2],
    ) -> io::Result<bool> {
        let is_merge = merged.iter().any(Option::is_some);
        if is_merge && self.changes.repeating.load(Relaxed) != 0 {
            return Ok(false);
        }
        writer.insert(&self.table, entry)?;
        if is_merge {
            self.changes.merges.fetch_add(1, SeqCst);
        }
        fence(SeqCst); // The placeholder is visible before the states are read and pages pinned.
        let intact = merged.iter().flatten().all(|other| other.state().is_live());
        if !intact {
            writer.remove(&self.table, entry);
        }
        Ok(intact)
    }

    /// Whether a glance shows that [`invalidate`](Self::invalidate) has nothing to do. Never so
    /// for a long range. The caller is one of the table's `Readers`.
    #[inline]
    pub(crate) fn is_clear(&self, range: AddrRange) -> bool {
        let merges = self.changes.merges.load(Acquire);
        let is_clear = self.table.is_clear(range, |entry| entry.state().can_retire());
        fence_after_rmw(); // The glance comes before the second reading, as a walk does.
        is_clear && self.changes.merges.load(Acquire) == merges
    }

    /// Retires every entry that overlaps `range`, and returns how many. The caller is one of the
    /// table's `Readers`, and has passed their fence.
    #[inline]
    pub(crate) fn invalidate(&self, range: AddrRange) -> u64 {
        let (mut retired, mut is_repeating) = (0, false);
        loop {
            let before = self.changes.merges.load(Acquire);
            self.table.walk(range, |entry| {
                if entry.state().can_retire() {
                    retired += u64::from(self.retire(entry, range));
                }
            });
            fence_after_rmw(); // The retirements are visible before the count is read.
            if self.changes.merges.load(Acquire) == before {
                break;
            }
            if !mem::replace(&mut is_repeating, true) {
                self.changes.repeating.fetch_add(1, SeqCst);
            }
        }
        if is_repeating {
            self.changes.repeating.fetch_sub(1, Relaxed);
        }
        retired
    }

    /// Retires and queues a live entry, or spoils a placeholder, if it overlaps `range`.
    /// Returns whether it has queued it.
    #[inline(never)]
    pub(crate) fn retire(&self, entry: &'static Entry, range: AddrRange) -> bool {
        entry.retire(range).then(|| self.enqueue(entry)).is_some()
    }

    /// Hands over an entry that the caller has made queued.
    pub(crate) fn enqueue(&self, entry: &'static Entry) {
        let _ = self.changes.queued.fetch_update(SeqCst, Relaxed, |top| {
            entry.link().store(top, Relaxed);
            Some(address(entry))
        });
    }

    pub(crate) fn has_queued(&self) -> bool {
        !self.changes.queued.load(SeqCst).is_null()
    }

    /// Takes all the queued entries.
    pub(crate) fn take_queued(&self) -> impl Iterator<Item = &'static Entry> + use<> {
        let top = if self.has_queued() {
            self.changes.queued.swap(null_mut(), Acquire)
        } else {
            null_mut()
        };
        // SAFETY: null, or pushed by `enqueue`.
        let mut next: Option<&'static Entry> = unsafe { top.as_ref() };
        iter::from_fn(move || next.inspect(|entry| next = entry.next()))
    }

    /// Claims those of the candidates that nobody holds, and parks the others.
    pub(crate) fn claim(&self, candidates: &mut [Candidate]) {
        let mut any_quick = false;
        for candidate in &mut *candidates {
            let parked = candidate.entry.park();
            any_quick |= parked.was_ever_quick();
            candidate.claim = Some(parked);
        }
        barrier::heavy(any_quick); // The states are visible before the slots are read.
        for held in self.blocks.held() {
            if let Some(candidate) =
                candidates.iter_mut().find(|candidate| std::ptr::eq(candidate.entry, held))
            {
                candidate.claim = None;
            }
        }
        for candidate in candidates {
            candidate.claim = candidate.claim.filter(|parked| candidate.entry.claim(*parked));
        }
    }
}
