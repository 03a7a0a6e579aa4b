//! The thread that runs ordinary subscribers. Only [`enqueue`] is on the event path.

use super::list::{Callback, ORDINARY};
use super::member::Member;
use super::queue::EventQueue;
use crate::Event;
use mrcache_process::gate::{self, Pass};
use mrcache_process::heap::NoMemory;
use mrcache_process::{
    Bell, PerProcess, Thread, Turns, event_readers, generation, is_generation, keep_library_loaded,
    outwait_loader, this_thread, wait_until,
};
use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

/// A subscriber may do anything, so it gets as much as a thread of the program usually has.
const STACK: usize = 8 << 20;
/// How long the call of a subscriber is put off for a fork, whose handlers may be waiting for it.
const WAIT_FOR_FORK: Duration = Duration::from_secs(5);

struct Dispatcher {
    queue: EventQueue,
    bell: Bell,
    is_started: AtomicBool,
    /// What [`this_thread`] says on the dispatch thread, or 0 until that runs.
    thread: AtomicUsize,
    /// The threads that wait for delivery. One may be in a fork handler, so they do not wait for forks.
    waiters: AtomicUsize,
}

static DISPATCHER: PerProcess<Dispatcher> = PerProcess::new();

fn has_subscribers() -> bool {
    ORDINARY.read(&event_readers().enter()).is_some()
}

/// Queues an event. In a forked child that has no dispatcher yet, [`start`] makes up for it.
pub(super) fn enqueue(event: Event) {
    if let Some(dispatcher) = DISPATCHER.peek() {
        dispatcher.queue.push(event);
        dispatcher.bell.ring();
    }
}

/// Starts the thread, unless this process has it.
pub(super) fn start() -> io::Result<()> {
    static STARTERS: Turns = Turns::new();
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    keep_library_loaded()?;
    if !HAS_HANDLERS.load(SeqCst) {
        // A fork must wait for a subscriber before the program's handlers take its locks.
        gate::renew_handlers()?;
        HAS_HANDLERS.store(true, SeqCst);
    }
    let dispatcher = DISPATCHER.get_or(Dispatcher::new)?;
    STARTERS.take(|| {
        if dispatcher.is_started.load(SeqCst) {
            return Ok(());
        }
        if has_subscribers() {
            // They were inherited through a fork, and have heard nothing since.
            dispatcher.queue.lose_events();
        }
        outwait_loader(|| Thread::spawn_with_stack(c"mrcache-events", STACK, || dispatcher.run()))?;
        dispatcher.is_started.store(true, SeqCst);
        Ok(())
    })
}

impl Dispatcher {
    fn new() -> Result<Self, NoMemory> {
        let (bell, is_started, thread, waiters) = Default::default();
        Ok(Self { queue: EventQueue::new()?, bell, is_started, thread, waiters })
    }

    /// It returns only in a child that a subscriber has forked.
    fn run(&self) {
        self.thread.store(this_thread(), SeqCst);
        let generation = generation();
        while is_generation(generation) {
            self.bell.sleep_unless(|| !self.queue.is_empty(), None);
            self.queue.drain(|event| self.deliver(event, generation));
        }
    }

    /// Calls the subscribers of this moment. One that subscribes meanwhile is left out, or a callback
    /// that renews its own subscription would never end.
    fn deliver(&self, event: Event, generation: u64) {
        let Some(subscribers) = ORDINARY.load() else { return };
        let call = |callback: &Callback| {
            if catch_unwind(AssertUnwindSafe(|| callback(event))).is_err() {
                mrcache_log::warn!(range = %event.range(), "a subscriber panicked");
            }
        };
        let _ = subscribers.overlapping(event.range(), |member| {
            if !is_generation(generation) {
                return Break(());
            }
            let _pass = Pass::after_forks(WAIT_FOR_FORK, || self.waiters.load(SeqCst) != 0);
            // SAFETY: this is the process's one dispatch thread, and `call` catches panics.
            let orphan = unsafe { member.run(generation, call) };
            // Its destructor may panic too.
            drop(catch_unwind(AssertUnwindSafe(|| drop(orphan))));
            Continue(())
        });
    }
}

/// Whether the caller is the dispatch thread, and so is inside a subscriber.
pub fn is_inside_subscriber() -> bool {
    DISPATCHER.peek().is_some_and(|dispatcher| dispatcher.thread.load(SeqCst) == this_thread())
}

/// This process's dispatcher, if it has one and the caller can wait for it.
fn dispatcher_unless_caller() -> Option<&'static Dispatcher> {
    DISPATCHER.peek().filter(|_| !is_inside_subscriber())
}

/// Waits until a closed member's callback has returned, unless that is the caller.
pub(super) fn wait_for_callback(member: &Member<Callback>) {
    if dispatcher_unless_caller().is_some() {
        wait_until(|| !member.is_running_in(generation()));
    }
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
    if let Some(dispatcher) = dispatcher_unless_caller() {
        // A signal handler may have jumped out of an event of this very thread, which only this
        // thread can be sure of, or out of one that had yet to ring.
        event_readers().wait();
        let is_delivered = dispatcher.queue.delivery_of_all();
        dispatcher.bell.ring();
        dispatcher.waiters.fetch_add(1, SeqCst);
        wait_until(is_delivered);
        dispatcher.waiters.fetch_sub(1, SeqCst);
    }
    Ok(())
}
