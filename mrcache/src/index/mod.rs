//! The lock-free half of a cache: finding entries, holding them and retiring them.
//! [`Index::invalidate`] is on the event path: it does not allocate, lock, wait or panic.
//!
//! **Miss against event.** A miss publishes a pending entry, fences, and registers. An event
//! follows the change of pages, fences, and walks. So either the walk finds the pending entry, or
//! the registration pins the new pages.
//!
//! **Merge against event.** Some events come only *before* their pages go. No caller asks for
//! such pages, but a merge could reach into them. So a merge publishes its pending entry, counts
//! itself, and then checks that the entries it takes in are live; and a walk repeats if the
//! count moved. Either the merge finds its neighbour retired, or a walk finds the pending entry.
//! No new merge begins while a walk repeats, so it soon ends.

mod counts;
mod entry;
mod hold;
mod scan;
mod seat;
mod seats;
mod state;
mod table;

pub(crate) use counts::Canonical;
pub(crate) use entry::{Coverage, Entry};
pub(crate) use hold::Hold;
pub(crate) use scan::Scanner;
pub(crate) use seat::OwnSeat;
pub(crate) use state::{AfterRelease, Sampling, State};
pub(crate) use table::{Table, Writer};

use crate::base::arena::Blank;
use crate::base::barrier;
use crate::base::link::Link;
use crate::base::list::Linked;
use crate::base::sync::{AtomicUsize, fence, fence_after_rmw, step};
use crate::terms::Access;
use monitor_core::AddrRange;
use seats::Seats;
use std::hint::cold_path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::{io, mem};

/// Hits read the seats and the table. Misses and events write the fields after them.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Index {
    seats: Seats,
    table: Table,
    changes: Changes,
}

#[expect(unsafe_code)]
// SAFETY: it has only atomics.
unsafe impl Blank for Index {}

#[derive(Default)]
#[repr(align(128))]
struct Changes {
    /// A stack of queued entries.
    queued: Link<Entry>,
    merges: AtomicUsize,
    /// How many walks are repeating.
    repeating: AtomicUsize,
}

impl Index {
    pub(crate) fn seats(&self) -> &Seats {
        &self.seats
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }

    /// The usual hit: the table's hint is right, and the thread's next slot is free. It calls
    /// nothing, and writes only to the thread's own seat. It may fail with a hold in hand, which
    /// the caller must release.
    #[inline(always)]
    pub(crate) fn hit_quickly(
        &'static self,
        start: usize,
        len: usize,
        tag: u64,
        access: Access,
    ) -> Result<Hold, Option<Hold>> {
        let Some(entry) = self.table.hint(start, tag, access) else {
            cold_path();
            return Err(None);
        };
        let Some(seat) = self.seats.first_choice() else {
            cold_path();
            return Err(None);
        };
        seat.hold_if(entry, || {
            step!("quick look at the seat", seat.allows_quick_hit(), else true)
                && step!("quick recheck", entry.serves_at_once(start, len, tag, access), else true)
        })
    }

    /// Holds a live entry that contains `range` and `suits` the request: through a slot if it can,
    /// and otherwise by count. `give_up` is given each hold that came too late.
    ///
    /// `suits` insists on the tag and the rights. It is also asked about entries that are not held, and may then be wrong.
    #[inline]
    pub(crate) fn hold(
        &self,
        seat: Option<OwnSeat>,
        range: AddrRange,
        (tag, access): (u64, Access),
        suits: impl Fn(&'static Entry) -> bool,
        give_up: impl Fn(Hold),
    ) -> Option<Hold> {
        let serves = |entry: &'static Entry| {
            entry.state().is_live()
                && entry.range().contains(range)
                && entry.serves_length(range.len())
                && suits(entry)
        };
        // A second try finds the entry that a merge has just put in the place of the first.
        for _ in 0..2 {
            let entry = self.table.find(range.start(), tag, access, serves)?;
            if let Some(seat) =
                seat.filter(|seat| seat.seat().is_awake() && !entry.state().is_sampled())
                && let Some(hold) = seat.hold(entry)
            {
                // Where `membarrier` is denied, the slot's light barrier was not enough.
                step!("holder's fence", barrier::careful());
                let is_open = |state: State| state.is_live() && !state.is_sampled();
                if step!("look at the seat", seat.seat().is_awake(), else true)
                    && step!("recheck", is_open(entry.state()) && serves(entry), else true)
                {
                    return Some(hold);
                }
                give_up(hold);
            }
            if entry.life().hold_if_live() {
                match Hold::counted(entry) {
                    hold if serves(entry) => return Some(hold),
                    hold => give_up(hold),
                }
            }
        }
        None
    }

    /// Puts a pending entry in the table. It may be wider than its request by the ranges of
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
        // The pending entry must be visible before the states are read and the pages pinned.
        step!("miss's fence", fence(SeqCst));
        let intact = merged
            .iter()
            .flatten()
            .all(|other| step!("merge's recheck", other.state().is_live(), else true));
        if !intact {
            writer.remove(&self.table, entry);
        }
        Ok(intact)
    }

    /// Whether a peek shows that [`invalidate`](Self::invalidate) has nothing to do. Never so
    /// for a long range. The caller is one of the table's `Readers`.
    #[inline]
    pub(crate) fn is_clear(&self, range: AddrRange) -> bool {
        let merges = self.changes.merges.load(Acquire);
        let is_clear = self.table.is_clear(range, |entry| entry.state().can_retire());
        fence_after_rmw(); // The peek comes before the second reading, as a walk does.
        is_clear && step!("peek's recheck", self.changes.merges.load(Acquire) == merges, else true)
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
            // The retirements must be visible before the count is read.
            step!("walker's fence", fence_after_rmw());
            if step!("second walk", self.changes.merges.load(Acquire) == before, else true) {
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

    /// Retires and queues a live entry, or spoils a pending entry, if it overlaps `range`.
    /// Returns whether it has queued it.
    #[inline(never)]
    pub(crate) fn retire(&self, entry: &'static Entry, range: AddrRange) -> bool {
        entry.retire(range).then(|| self.changes.queued.push(entry, entry.link())).is_some()
    }

    pub(crate) fn has_queued(&self) -> bool {
        self.changes.queued.load(SeqCst).is_some()
    }

    /// Takes all the queued entries.
    #[inline]
    pub(crate) fn take_queued(&self) -> Queued {
        Queued(self.has_queued().then(|| self.changes.queued.take(Acquire)).flatten())
    }
}

/// Queued entries that a reclaimer has taken over, and has yet to look at.
#[derive(Default)]
pub(crate) struct Queued(Option<&'static Entry>);

impl Queued {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

impl Iterator for Queued {
    type Item = &'static Entry;

    #[inline]
    fn next(&mut self) -> Option<&'static Entry> {
        self.0.inspect(|entry| self.0 = entry.next())
    }
}
