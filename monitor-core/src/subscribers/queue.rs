//! The fixed queue from the event path to the dispatch thread. `push` never waits.
//!
//! Each cell has a turn number. It equals a producer's position when the cell is free for that
//! position, and is one more when the event in it is complete. Events that find the queue full are
//! lost, as is one whose producer a signal handler has jumped out of. One on everything stands for them.

use crate::{AddrRange, Cause, Event};
use mrcache_process::event_readers;
use mrcache_process::heap::{self, NoMemory};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const CAPACITY: usize = 4096;

#[derive(Default)]
struct Cell {
    turn: AtomicUsize,
    start: AtomicUsize,
    len: AtomicUsize,
    cause: AtomicUsize,
}

/// Any number of threads may push at once, and only one may drain.
pub(super) struct EventQueue {
    cells: Vec<Cell>,
    /// How many positions producers have taken, and how many of those have been delivered.
    pushed: AtomicUsize,
    delivered: AtomicUsize,
    /// How often events have been lost, and for how many of those times that has been made up.
    losses: AtomicUsize,
    losses_delivered: AtomicUsize,
}

impl EventQueue {
    /// An empty queue.
    pub(super) fn new() -> Result<Self, NoMemory> {
        let cell = |turn| Cell { turn: AtomicUsize::new(turn), ..Cell::default() };
        let (pushed, delivered, losses, losses_delivered) = Default::default();
        let cells = heap::collect((0..CAPACITY).map(cell))?;
        Ok(Self { cells, pushed, delivered, losses, losses_delivered })
    }

    /// Adds an event. The caller is one of the event path's readers.
    pub(super) fn push(&self, event: Event) {
        let mut position = self.pushed.load(Relaxed);
        let cell = loop {
            let cell = &self.cells[position % CAPACITY];
            if cell.turn.load(Acquire) < position {
                return self.lose_events();
            }
            match self.pushed.compare_exchange_weak(position, position + 1, SeqCst, Relaxed) {
                Ok(_) => break cell,
                Err(now) => position = now,
            }
        };
        cell.start.store(event.range().start(), Relaxed);
        cell.len.store(event.range().len(), Relaxed);
        cell.cause.store(event.cause() as usize, Relaxed);
        cell.turn.store(position + 1, SeqCst);
    }

    /// Has [`Event::ANYTHING`] delivered in place of all that is queued.
    pub(super) fn lose_events(&self) {
        self.losses.fetch_add(1, SeqCst);
    }

    /// Delivers until the queue is empty. Only one thread may call it, and not on the event path.
    pub(super) fn drain(&self, mut deliver: impl FnMut(Event)) {
        while !self.is_empty() {
            let (position, losses) = (self.delivered.load(SeqCst), self.losses.load(SeqCst));
            let when_complete = || {
                self.event_at(position).or_else(|| {
                    event_readers().wait(); // Its producer has then finished, or never will.
                    self.event_at(position)
                })
            };
            if losses == self.losses_delivered.load(SeqCst)
                && let Some(event) = when_complete()
            {
                deliver(event);
                self.free(position);
                self.delivered.store(position + 1, SeqCst);
            } else {
                // One event stands for all that are queued, which makes room at once.
                let pushed = self.pushed.load(SeqCst);
                event_readers().wait();
                (position..pushed).for_each(|position| self.free(position));
                deliver(Event::ANYTHING);
                self.delivered.store(pushed, SeqCst);
                self.losses_delivered.store(losses, SeqCst);
            }
        }
    }

    /// Whether the delivery of every event has returned.
    pub(super) fn is_empty(&self) -> bool {
        self.delivery_of_all()()
    }

    /// Returns a test of whether the events that have been pushed by now are delivered.
    pub(super) fn delivery_of_all(&self) -> impl Fn() -> bool {
        let (pushed, losses) = (self.pushed.load(SeqCst), self.losses.load(SeqCst));
        move || {
            self.delivered.load(SeqCst) >= pushed && self.losses_delivered.load(SeqCst) >= losses
        }
    }

    /// The event at `position`, if it is complete.
    fn event_at(&self, position: usize) -> Option<Event> {
        let cell = &self.cells[position % CAPACITY];
        (cell.turn.load(Acquire) == position + 1).then(|| {
            let range = AddrRange::saturating(cell.start.load(Relaxed), cell.len.load(Relaxed));
            Event::new(range, Cause::from_index(cell.cause.load(Relaxed)))
        })
    }

    /// Frees the cell of `position`, whose producer has finished with it or never will.
    fn free(&self, position: usize) {
        self.cells[position % CAPACITY].turn.store(position + CAPACITY, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(page: usize) -> Event {
        Event::new(AddrRange::saturating(page << 12, 1 << 12), Cause::Unmapped)
    }

    /// The events, each of which must count until its delivery has returned.
    fn drained(queue: &EventQueue) -> Vec<Event> {
        let mut events = Vec::new();
        queue.drain(|event| {
            assert!(!queue.is_empty());
            events.push(event);
        });
        assert!(queue.is_empty());
        events
    }

    #[test]
    fn one_event_stands_for_an_overflow_or_for_an_abandoned_push() {
        let queue = EventQueue::new().unwrap();
        let overflow = || (0..=CAPACITY).for_each(|page| queue.push(event(page)));
        let abandon = || _ = queue.pushed.fetch_add(1, SeqCst);
        for lose in [&overflow as &dyn Fn(), &abandon] {
            lose();
            queue.push(event(1));
            assert_eq!(drained(&queue), [Event::ANYTHING]);
            queue.push(event(2));
            assert_eq!(drained(&queue), [event(2)]);
        }
    }
}
