//! The thread that runs ordinary subscribers. Only [`enqueue`] and [`lose_events`] are on the
//! event path.

use super::member::Member;
use super::pause::Pause;
use super::ring::Ring;
use super::roster::{Callback, ORDINARY};
use crate::Event;
use mrcache_process::Bell;
use mrcache_process::Thread;
use mrcache_process::heap::NoMemory;
use mrcache_process::keep_library_loaded;
use mrcache_process::this_thread;
use mrcache_process::wait_until;
use mrcache_process::{ForkHandlers, PerProcess, Turns, event_readers, generation, is_generation};
use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A subscriber may do anything, so it gets as much as a thread of the program usually has.
const STACK: usize = 8 << 20;

struct Dispatcher {
    ring: Ring,
    bell: Bell,
    pause: Pause,
    is_started: AtomicBool,
    /// What [`this_thread`] says on the dispatch thread, or 0 until that runs.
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
    static STARTERS: Turns = Turns::new();
    keep_library_loaded()?;
    pause_around_forks()?;
    let dispatcher = DISPATCHER.get_or(Dispatcher::new)?;
    STARTERS.take(|| {
        if dispatcher.is_started.load(SeqCst) {
            return Ok(());
        }
        ORDINARY.share()?;
        if has_subscribers() {
            // They were inherited through a fork, and have heard nothing since.
            lose_events();
        }
        Thread::spawn_with_stack(c"mrcache-events", STACK, || dispatcher.run())?;
        dispatcher.is_started.store(true, SeqCst);
        Ok(())
    })
}

/// A subscriber that forks is not waited for, and no other runs until it returns.
fn pause_around_forks() -> Result<(), NoMemory> {
    static HANDLERS: ForkHandlers = ForkHandlers::new(before, after, None);
    extern "C" fn before() {
        dispatcher_unless_caller().inspect(|dispatcher| dispatcher.pause.begin());
    }
    extern "C" fn after() {
        dispatcher_unless_caller().inspect(|dispatcher| dispatcher.pause.end());
    }
    HANDLERS.add()
}

impl Dispatcher {
    fn new() -> Result<Self, NoMemory> {
        Ok(Self {
            ring: Ring::new()?,
            bell: Bell::default(),
            pause: Pause::default(),
            is_started: false.into(),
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
                self.deliver(Event::ANYTHING, generation);
                self.delivered.store(pushed, SeqCst);
                self.losses_delivered.store(losses, SeqCst);
            } else if let Some(event) = self.ring.take(position) {
                self.deliver(event, generation);
                self.delivered.store(position + 1, SeqCst);
            } else if self.ring.pushed() != position {
                // The event is incomplete. Its producer either completes it, or has been jumped
                // out of, which the wait turns into a loss.
                event_readers().wait();
            } else {
                let has_work =
                    || self.ring.pushed() != position || self.losses.load(SeqCst) != losses;
                self.bell.sleep_unless(has_work, None);
            }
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
            self.pause.between_forks(|| {
                // SAFETY: this is the process's one dispatch thread, and `call` catches panics.
                let orphan = unsafe { member.run(generation, call) };
                // Its destructor may panic too.
                drop(catch_unwind(AssertUnwindSafe(|| drop(orphan))));
            });
            if is_generation(generation) { Continue(()) } else { Break(()) }
        });
        ORDINARY.hand_back(subscribers);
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
        let (pushed, losses) = (dispatcher.ring.pushed(), dispatcher.losses.load(SeqCst));
        dispatcher.bell.ring();
        dispatcher.pause.lifted(|| {
            wait_until(|| {
                dispatcher.delivered.load(SeqCst) >= pushed
                    && dispatcher.losses_delivered.load(SeqCst) >= losses
            })
        });
    }
    Ok(())
}
