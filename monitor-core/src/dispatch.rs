//! The thread that runs ordinary subscribers. Only [`enqueue`] is on the event path.

use crate::bell::Bell;
use crate::fork::{PerProcess, generation};
use crate::ring::Ring;
use crate::sync::pause;
use crate::thread::Thread;
use crate::{AddrRange, Event};
use arc_swap::ArcSwap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

pub(crate) struct Listener {
    range: AddrRange,
    callback: Box<dyn Fn(Event) + Send + Sync>,
    cancelled: AtomicBool,
    /// The generation of the process in which the callback is running, or 0.
    running_in: AtomicU64,
}

#[derive(Default)]
struct Dispatcher {
    ring: Ring,
    bell: Bell,
    thread: Mutex<Option<Thread>>,
    delivered: AtomicUsize,
    overflows: AtomicUsize,
    overflows_delivered: AtomicUsize,
}

static LISTENERS: LazyLock<ArcSwap<Vec<Arc<Listener>>>> = LazyLock::new(ArcSwap::default);
static DISPATCHER: PerProcess<Dispatcher> = PerProcess::new();

/// Queues an event. In a forked child that has no dispatcher yet, `start` makes up for it.
pub(crate) fn enqueue(event: Event) {
    if let Some(dispatcher) = DISPATCHER.peek() {
        if !dispatcher.ring.push(event) {
            dispatcher.overflows.fetch_add(1, SeqCst);
        }
        dispatcher.bell.ring();
    }
}

fn start() -> io::Result<&'static Dispatcher> {
    crate::resident::keep_library_loaded();
    let dispatcher = DISPATCHER.get();
    let mut thread = dispatcher.thread.lock().unwrap_or_else(PoisonError::into_inner);
    if thread.is_none() {
        if !LISTENERS.load().is_empty() {
            // They were inherited through a fork, and have heard nothing since.
            dispatcher.overflows.fetch_add(1, SeqCst);
        }
        *thread = Some(Thread::spawn(c"mrcache-events", || dispatcher.run())?);
    }
    Ok(dispatcher)
}

impl Dispatcher {
    fn run(&self) {
        loop {
            let (position, overflows) = (self.delivered.load(SeqCst), self.overflows.load(SeqCst));
            let overflowed = overflows != self.overflows_delivered.load(SeqCst);
            if overflowed {
                // This one event stands for all that are queued, which makes room at once.
                let queued =
                    (position..self.ring.pushed()).map_while(|at| self.ring.take(at)).count();
                deliver(Event::ANYTHING);
                self.delivered.store(position + queued, SeqCst);
                self.overflows_delivered.store(overflows, SeqCst);
            } else if let Some(event) = self.ring.take(position) {
                deliver(event);
                self.delivered.store(position + 1, SeqCst);
            } else {
                let has_work =
                    || self.ring.is_ready(position) || self.overflows.load(SeqCst) != overflows;
                self.bell.sleep_unless(has_work, None);
            }
        }
    }

    fn is_current_thread(&self) -> bool {
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        thread.as_ref().is_some_and(Thread::is_current)
    }
}

fn deliver(event: Event) {
    let listeners = LISTENERS.load_full();
    for listener in listeners.iter() {
        if !listener.range.overlaps(event.range()) {
            continue;
        }
        // Either `remove` sees that we are running, or we see that it has cancelled.
        listener.running_in.store(generation(), SeqCst);
        if !listener.cancelled.load(SeqCst)
            && catch_unwind(AssertUnwindSafe(|| (listener.callback)(event))).is_err()
        {
            tracing::warn!(range = %event.range(), "a subscriber panicked");
        }
        listener.running_in.store(0, SeqCst);
    }
    // This may drop a subscriber that has gone meanwhile, whose destructor may panic too.
    drop(catch_unwind(AssertUnwindSafe(|| drop(listeners))));
}

pub(crate) fn add(
    range: AddrRange,
    callback: Box<dyn Fn(Event) + Send + Sync>,
) -> io::Result<Arc<Listener>> {
    start()?;
    let listener =
        Arc::new(Listener { range, callback, cancelled: false.into(), running_in: 0.into() });
    LISTENERS.rcu(|all| all.iter().chain([&listener]).cloned().collect::<Vec<_>>());
    Ok(listener)
}

pub(crate) fn remove(listener: &Arc<Listener>) {
    listener.cancelled.store(true, SeqCst);
    LISTENERS.rcu(|all| {
        all.iter().filter(|other| !Arc::ptr_eq(other, listener)).cloned().collect::<Vec<_>>()
    });
    if !DISPATCHER.peek().is_some_and(Dispatcher::is_current_thread) {
        wait_until(|| listener.running_in.load(SeqCst) != generation());
    }
}

fn wait_until(done: impl Fn() -> bool) {
    let mut attempt: u32 = 0;
    while !done() {
        pause(attempt);
        attempt = attempt.saturating_add(1);
    }
}

/// Waits until ordinary subscribers have heard of every event published so far. Inside a
/// subscriber it returns at once.
///
/// In a forked child it also starts the dispatch thread again, which is all that can fail.
pub fn wait_for_delivery() -> io::Result<()> {
    if LISTENERS.load().is_empty() {
        return Ok(());
    }
    let dispatcher = start()?;
    if !dispatcher.is_current_thread() {
        let (pushed, overflows) = (dispatcher.ring.pushed(), dispatcher.overflows.load(SeqCst));
        wait_until(|| {
            dispatcher.delivered.load(SeqCst) >= pushed
                && dispatcher.overflows_delivered.load(SeqCst) >= overflows
        });
    }
    Ok(())
}
