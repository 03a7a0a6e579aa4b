//! The fixed queue from the event path to the dispatch thread. `push` never waits.
//!
//! Each cell has a turn number. It equals a producer's position when the cell is free for that
//! position, and is one more when the event in it is complete.

use crate::{AddrRange, Cause, Event};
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

/// Any number of threads may push at once, and only the dispatch thread takes.
pub(crate) struct Ring {
    cells: Vec<Cell>,
    pushed: AtomicUsize,
}

impl Ring {
    pub(crate) fn new() -> Result<Self, NoMemory> {
        let cell = |turn| Cell { turn: AtomicUsize::new(turn), ..Cell::default() };
        Ok(Self { cells: heap::collect((0..CAPACITY).map(cell))?, pushed: AtomicUsize::new(0) })
    }

    /// Adds an event, or returns `false` if the ring is full.
    pub(crate) fn push(&self, event: Event) -> bool {
        let mut position = self.pushed.load(Relaxed);
        let cell = loop {
            let cell = &self.cells[position % CAPACITY];
            if cell.turn.load(Acquire) < position {
                return false;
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
        true
    }

    /// How many positions producers have taken. Whatever they did before that is then visible.
    pub(crate) fn pushed(&self) -> usize {
        self.pushed.load(Acquire)
    }

    /// Takes the event at `position`, if it is complete. Positions are taken in order.
    pub(crate) fn take(&self, position: usize) -> Option<Event> {
        let cell = &self.cells[position % CAPACITY];
        (cell.turn.load(Acquire) == position + 1).then(|| {
            let range = AddrRange::saturating(cell.start.load(Relaxed), cell.len.load(Relaxed));
            let event = Event::new(range, Cause::from_index(cell.cause.load(Relaxed)));
            self.discard(position);
            event
        })
    }

    /// Frees the cell of `position`, whose producer has finished with it or never will.
    pub(crate) fn discard(&self, position: usize) {
        self.cells[position % CAPACITY].turn.store(position + CAPACITY, Release);
    }
}
