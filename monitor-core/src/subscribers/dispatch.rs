//! The thread that runs ordinary subscribers. Only [`enqueue`] and [`lose_events`] are on the
//! event path.

use super::member::Member;
use super::ring::Ring;
use super::roster::{Callback, ORDINARY};
use crate::Event;
use crate::fork::{PerProcess, event_readers, generation, is_generation};
use crate::host::resident::keep_library_loaded;
use crate::host::thread::{Thread, this_thread};
use crate::lockfree::bell::Bell;
use crate::os::heap::NoMemory;
use crate::sync::wait_until;
use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

/// A subscriber may do anything, so it gets as much as a thread of the program usually has.
const STACK: usize = 8 << 20;

struct Dispatcher {
    ring: Ring,
    bell: Bell,
    /// Whether the thread has been started.
    is_started: Mutex<bool>,
    /// What [`this_thread`] says on it, or 0.
    thread: AtomicUsize,
    /// How many positions of the ring have been delivered.
    delivered: AtomicUsize,
    /// How often events have been lost, and for how many of those times subscribers have been told.
    losses: AtomicUsize,
    losses_delivered: AtomicUsize,
}

static DISPATCHER: PerProcess<Dispatcher> = PerProcess::new();

fn has_subscribers() -> bool {
    ORDINARY.read(&event_readers().enter()).is_some()
}

/// Queues an event. In a forked child that has no dispatcher yet, [`start`] makes up for it.
pub(super) fn enqueue(event: Event) {
    match DISPATCHER.peek() {
        Some(dispatcher) if dispatcher.ring.push(event) => dispatcher.bell.ring(),
        _ => lose_events(),
    }
}

/// Has the subscribers told that anything may have changed, in place of all that is queued.
pub(super) fn lose_events() {
    if let Some(dispatcher) = DISPATCHER.peek() {
        dispatcher.losses.fetch_add(1, SeqCst);
        dispatcher.bell.ring();
    }
}

/// Starts the thread, unless this process has it.
pub(super) fn start() -> io::Result<()> {
    keep_library_loaded()?;
    let dispatcher = DISPATCHER.get_or(Dispatcher::new)?;
    let mut is_started = dispatcher.is_started.lock().unwrap_or_else(PoisonError::into_inner);
    if !*is_started {
        ORDINARY.share()?;
        if has_subscribers() {
            // They were inherited through a fork, and have heard nothing since.
            lose_events();
        }
        Thread::spawn_with_stack(c"mrcache-events", STACK, || dispatcher.run())?;
        *is_started = true;
    }
    Ok(())
}

impl Dispatcher {
    fn new() -> Result<Self, NoMemory> {
        Ok(Self {
            ring: Ring::new()?,
            bell: Bell::default(),
            is_started: Mutex::new(false),
            thread: 0.into(),
            delivered: 0.into(),
            losses: 0.into(),
            losses_delivered: 0.into(),
        })
    }

    /// It returns only in a child that a subscriber has forked.
    fn run(&self) {
        self.thread.store(this_thread(), SeqCst);
        let generation = generation();
        while is_generation(generation) {
            let (position, losses) = (self.delivered.load(SeqCst), self.losses.load(SeqCst));
            if losses != self.losses_delivered.load(SeqCst) {
                // One event stands for all that are queued, which makes room at once. After the
                // wait, a position that is still incomplete is one that a signal handler jumped from.
                let pushed = self.ring.pushed();
                event_readers().wait();
                (position..pushed).for_each(|position| self.ring.discard(position));
                deliver(Event::ANYTHING, generation);
                self.delivered.store(pushed, SeqCst);
                self.losses_delivered.store(losses, SeqCst);
            } else if let Some(event) = self.ring.take(position) {
                deliver(event, generation);
                self.delivered.store(position + 1, SeqCst);
            } else {
                let has_work =
                    || self.ring.is_ready(position) || self.losses.load(SeqCst) != losses;
                self.bell.sleep_unless(has_work, None);
            }
        }
    }
}

/// Calls the subscribers of this moment. One that subscribes meanwhile is left out, or a callback
/// that renews its own subscription would never end.
fn deliver(event: Event, generation: u64) {
    let Some(subscribers) = ORDINARY.load() else { return };
    let call = |callback: &Callback| {
        if catch_unwind(AssertUnwindSafe(|| callback(event))).is_err() {
            tracing::warn!(range = %event.range(), "a subscriber panicked");
        }
    };
    let _ = subscribers.overlapping(event.range(), |member| {
        // SAFETY: this is the process's one dispatch thread, and `call` catches panics.
        let orphan = unsafe { member.run(generation, call) };
        // Its destructor may panic too.
        drop(catch_unwind(AssertUnwindSafe(|| drop(orphan))));
        if is_generation(generation) { Continue(()) } else { Break(()) }
    });
}

/// Whether the caller is the dispatch thread, and so is inside a subscriber.
pub fn is_inside_subscriber() -> bool {
    DISPATCHER.peek().is_some_and(|dispatcher| dispatcher.thread.load(SeqCst) == this_thread())
}

/// Waits for the dispatch thread until `done`, unless the caller is that thread.
fn wait_for_dispatcher(done: impl FnMut() -> bool) {
    if !is_inside_subscriber() {
        wait_until(done);
    }
}

/// Waits until a closed member's callback has returned, unless that is the caller.
pub(super) fn wait_for_callback(member: &Member<Callback>) {
    wait_for_dispatcher(|| !member.is_running_in(generation()));
}

/// Waits until ordinary subscribers have heard of every event published so far. Inside a
/// subscriber it returns at once.
///
/// In a forked child it also starts the dispatch thread again, which is all that can fail.
pub fn wait_for_delivery() -> io::Result<()> {
    if !has_subscribers() {
        return Ok(());
    }
    start()?;
    if let Some(dispatcher) = DISPATCHER.peek() {
        let (pushed, losses) = (dispatcher.ring.pushed(), dispatcher.losses.load(SeqCst));
        wait_for_dispatcher(|| {
            dispatcher.delivered.load(SeqCst) >= pushed
                && dispatcher.losses_delivered.load(SeqCst) >= losses
        });
    }
    Ok(())
}
