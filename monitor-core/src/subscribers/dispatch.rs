//! The thread that runs ordinary subscribers. Only [`enqueue`] is on the event path.

use crate::Event;
use crate::fork::{PerProcess, event_readers, generation};
use crate::host::thread::Thread;
use crate::lockfree::bell::Bell;
use crate::os::heap::NoMemory;
use crate::subscribers::inline::{Kind, SUBSCRIBERS};
use crate::subscribers::ring::Ring;
use crate::sync::wait_until;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};

/// An ordinary subscriber.
pub(crate) struct Listener {
    callback: Box<dyn Fn(Event) + Send + Sync>,
    /// The generation of the process in which the callback is running, or 0.
    running_in: AtomicU64,
    /// It has unsubscribed while running, so the dispatch thread frees it.
    is_orphan: AtomicBool,
}

impl Listener {
    pub(crate) fn new(callback: Box<dyn Fn(Event) + Send + Sync>) -> Self {
        Self { callback, running_in: 0.into(), is_orphan: false.into() }
    }

    /// Waits for a listener that no reader can find any more. Returns whether the caller may free
    /// it: not from inside the callback, nor if a fork has caught it running.
    pub(crate) fn finish(&self) -> bool {
        let running_in = || self.running_in.load(SeqCst);
        if !DISPATCHER.peek().is_some_and(Dispatcher::is_current_thread) {
            wait_until(|| running_in() != generation());
        }
        self.is_orphan.store(running_in() != 0, SeqCst);
        running_in() == 0
    }
}

pub(crate) struct Dispatcher {
    ring: Ring,
    bell: Bell,
    thread: Mutex<Option<Thread>>,
    delivered: AtomicUsize,
    overflows: AtomicUsize,
    overflows_delivered: AtomicUsize,
}

static DISPATCHER: PerProcess<Dispatcher> = PerProcess::new();

fn has_listeners() -> bool {
    let reading = event_readers().enter();
    SUBSCRIBERS.items(&reading).any(|subscriber| matches!(subscriber.kind, Kind::Ordinary(_)))
}

/// Queues an event. In a forked child that has no dispatcher yet, `start` makes up for it.
#[inline(never)]
pub(crate) fn enqueue(event: Event) {
    if let Some(dispatcher) = DISPATCHER.peek() {
        if !dispatcher.ring.push(event) {
            dispatcher.overflows.fetch_add(1, SeqCst);
        }
        dispatcher.bell.ring();
    }
}

pub(crate) fn start() -> io::Result<&'static Dispatcher> {
    crate::host::resident::keep_library_loaded()?;
    let dispatcher = DISPATCHER.get_or(Dispatcher::new)?;
    let mut thread = dispatcher.thread.lock().unwrap_or_else(PoisonError::into_inner);
    if thread.is_none() {
        if has_listeners() {
            // They were inherited through a fork, and have heard nothing since.
            dispatcher.overflows.fetch_add(1, SeqCst);
        }
        *thread = Some(Thread::spawn(c"mrcache-events", || dispatcher.run())?);
    }
    Ok(dispatcher)
}

impl Dispatcher {
    fn new() -> Result<Self, NoMemory> {
        Ok(Self {
            ring: Ring::new()?,
            bell: Bell::default(),
            thread: Mutex::new(None),
            delivered: 0.into(),
            overflows: 0.into(),
            overflows_delivered: 0.into(),
        })
    }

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

/// A callback may change the chain, so each is looked for anew, and runs outside the reading.
fn deliver(event: Event) {
    // One that subscribes meanwhile is left out, or a callback that renews itself would never end.
    let newest = SUBSCRIBERS.items(&event_readers().enter()).last().map_or(0, |it| it.number);
    let mut last = 0;
    loop {
        let reading = event_readers().enter();
        let next = SUBSCRIBERS.nodes(&reading).find_map(|node| {
            // SAFETY: we are reading. After that, `Listener::finish` keeps the node while it runs.
            let subscriber = &unsafe { node.as_ref() }.item;
            let Kind::Ordinary(listener) = &subscriber.kind else { return None };
            ((last + 1..=newest).contains(&subscriber.number)
                && subscriber.range.overlaps(event.range()))
            .then_some((node, subscriber.number, listener))
        });
        let Some((node, number, listener)) = next else { return };
        listener.running_in.store(generation(), SeqCst);
        drop(reading);

        last = number;
        if catch_unwind(AssertUnwindSafe(|| (listener.callback)(event))).is_err() {
            tracing::warn!(range = %event.range(), "a subscriber panicked");
        }
        if listener.is_orphan.load(SeqCst) {
            // SAFETY: its subscription has left the box to us. Its destructor may panic too.
            drop(catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(node.as_ptr()) }))));
        } else {
            listener.running_in.store(0, SeqCst);
        }
    }
}

/// Waits until ordinary subscribers have heard of every event published so far. Inside a
/// subscriber it returns at once.
///
/// In a forked child it also starts the dispatch thread again, which is all that can fail.
pub fn wait_for_delivery() -> io::Result<()> {
    if !has_listeners() {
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
