//! The start of the event path. [`notify`] only records: it does not allocate, lock, wait, log,
//! panic or touch thread-local storage.

use crate::fork::{PerProcess, event_readers};
use crate::snapshot::Snapshot;
use crate::{AddrRange, Event, dispatch};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::{Arc, Mutex, PoisonError};

/// A subscriber that runs inside the call that changes the pages.
///
/// # Safety
///
/// `on_event` runs inside `free` under the allocator's lock, on dying threads, in signal
/// handlers, after `fork`, and on many threads at once. It must not allocate, lock, wait, log,
/// panic, change `errno`, touch thread-local storage, or change any mapping.
pub unsafe trait InlineSubscriber: Send + Sync + 'static {
    /// Records an event that overlaps the subscribed range.
    fn on_event(&self, event: Event);
}

#[derive(Clone)]
pub(crate) struct Item {
    pub(crate) id: u64,
    pub(crate) range: AddrRange,
    /// `None` stands for an ordinary subscriber, whose events go to the dispatch thread.
    pub(crate) subscriber: Option<Arc<dyn InlineSubscriber>>,
}

static ITEMS: Snapshot<Vec<Item>> = Snapshot::new(AtomicPtr::new(null_mut()));
static WRITER: PerProcess<Mutex<()>> = PerProcess::new();

/// Publishes an event to every subscriber whose range it overlaps. Inline subscribers have run
/// when it returns.
///
/// Safe to call inside an allocator or a signal handler. It leaves `errno` alone.
#[inline]
pub fn notify(event: Event) {
    ITEMS.read(event_readers(), |items| {
        let mut queue = false;
        for item in items.iter().filter(|item| item.range.overlaps(event.range())) {
            match &item.subscriber {
                Some(subscriber) => subscriber.on_event(event),
                None => queue = true,
            }
        }
        if queue {
            dispatch::enqueue(event);
        }
    });
}

/// Changes the list. When it returns, no thread is using the old one. Not on the event path.
pub(crate) fn edit(change: impl FnOnce(&mut Vec<Item>)) {
    let writer = WRITER.get().lock().unwrap_or_else(PoisonError::into_inner);
    let mut items = ITEMS.read(event_readers(), Vec::clone).unwrap_or_default();
    change(&mut items);
    let old = ITEMS.replace(event_readers(), items);
    drop(writer);
    drop(old); // A subscriber's destructor may unsubscribe another.
}
