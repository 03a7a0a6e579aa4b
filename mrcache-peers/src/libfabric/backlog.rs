//! The events that libfabric has not been told of yet. `on_event` is on the event path.
//!
//! A writer claims a position, fills its slot and stamps it. The one reader that drains passes a
//! slot on and only then moves the tail, so at every moment an event is in here, or delivered, or
//! both. What cannot be read exactly (a slot being filled, an overflow) touches everything.

use monitor_core::{AddrRange, Event, InlineSubscriber};
use mrcache_process::heap::{self, NoMemory};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

const SLOTS: usize = 1024;

#[derive(Default)]
struct Slot {
    /// One more than the position whose range the slot holds.
    stamp: AtomicUsize,
    start: AtomicUsize,
    len: AtomicUsize,
}

pub(super) struct Backlog {
    slots: Vec<Slot>,
    head: AtomicUsize,
    tail: AtomicUsize,
    overflows: AtomicUsize,
}

// SAFETY: it only updates atomics, and retries only when another writer has made progress.
unsafe impl InlineSubscriber for Backlog {
    fn on_event(&self, event: Event) {
        let claim = |head| (head < self.tail.load(SeqCst) + SLOTS).then_some(head + 1);
        match self.head.fetch_update(SeqCst, SeqCst, claim) {
            Ok(position) => {
                let slot = &self.slots[position % SLOTS];
                slot.start.store(event.range().start(), SeqCst);
                slot.len.store(event.range().len(), SeqCst);
                slot.stamp.store(position + 1, SeqCst);
            }
            Err(_) => _ = self.overflows.fetch_add(1, SeqCst),
        }
    }
}

impl Backlog {
    pub(super) fn new() -> Result<Self, NoMemory> {
        let slots = heap::collect((0..SLOTS).map(|_| Slot::default()))?;
        Ok(Self { slots, head: 0.into(), tail: 0.into(), overflows: 0.into() })
    }

    /// A slot that is reused meanwhile gives nonsense, but its event has then been delivered.
    fn range_at(&self, position: usize) -> Option<AddrRange> {
        let slot = &self.slots[position % SLOTS];
        (slot.stamp.load(SeqCst) == position + 1)
            .then(|| AddrRange::saturating(slot.start.load(SeqCst), slot.len.load(SeqCst)))
    }

    /// Whether an undelivered event may overlap `range`.
    pub(super) fn touches(&self, range: AddrRange) -> bool {
        self.overflows.load(SeqCst) != 0
            || (self.tail.load(SeqCst)..self.head.load(SeqCst))
                .any(|position| self.range_at(position).is_none_or(|event| event.overlaps(range)))
    }

    /// Delivers what is ready. Only one thread may call it.
    pub(super) fn drain(&self, mut deliver: impl FnMut(AddrRange)) {
        let overflows = self.overflows.load(SeqCst);
        if overflows != 0 {
            deliver(AddrRange::ALL);
            self.overflows.fetch_sub(overflows, SeqCst);
        }
        for position in self.tail.load(SeqCst)..self.head.load(SeqCst) {
            let Some(range) = self.range_at(position) else { return };
            deliver(range);
            self.tail.store(position + 1, SeqCst);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use monitor_core::Cause;

    fn page(index: usize) -> AddrRange {
        AddrRange::saturating(index << 12, 1 << 12)
    }

    #[test]
    fn an_event_counts_until_its_delivery_has_returned() {
        let backlog = Backlog::new().unwrap();
        for index in 0..3 * SLOTS {
            backlog.on_event(Event::new(page(index), Cause::Unmapped));
            assert!(!backlog.touches(page(index + 1)));
            let mut delivered = Vec::new();
            backlog.drain(|range| delivered.push((range, backlog.touches(range))));
            assert_eq!(delivered, [(page(index), true)]);
            assert!(!backlog.touches(AddrRange::ALL));
        }
    }

    #[test]
    fn an_overflow_touches_everything_until_everything_is_delivered() {
        let backlog = Backlog::new().unwrap();
        (0..=SLOTS).for_each(|index| backlog.on_event(Event::new(page(index), Cause::Unmapped)));
        assert!(backlog.touches(page(9 * SLOTS)));
        let mut delivered = Vec::new();
        backlog.drain(|range| delivered.push(range));
        assert!(delivered.contains(&AddrRange::ALL));
        assert!(!backlog.touches(AddrRange::ALL));
    }

    #[test]
    fn a_slot_that_is_being_filled_holds_up_the_tail() {
        let backlog = Backlog::new().unwrap();
        backlog.head.store(1, SeqCst);
        backlog.on_event(Event::new(page(1), Cause::Unmapped));
        backlog.drain(|range| panic!("{range} overtook an earlier event"));
        assert!(backlog.touches(page(7)));
    }
}
