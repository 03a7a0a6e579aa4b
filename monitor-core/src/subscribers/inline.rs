//! The start of the event path. [`notify`] only records: it does not allocate, lock, wait, log,
//! panic or touch thread-local storage.

use crate::fork::event_readers;
use crate::subscribers::chain::Chain;
use crate::subscribers::dispatch::{self, Listener};
use crate::{AddrRange, Event};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;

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

// SAFETY: it only calls one.
unsafe impl<S: InlineSubscriber + ?Sized> InlineSubscriber for Arc<S> {
    #[inline]
    fn on_event(&self, event: Event) {
        S::on_event(self, event);
    }
}

// SAFETY: it only calls one.
unsafe impl<S: InlineSubscriber + ?Sized> InlineSubscriber for &'static S {
    #[inline]
    fn on_event(&self, event: Event) {
        S::on_event(self, event);
    }
}

pub(crate) enum Kind {
    Inline(Box<dyn InlineSubscriber>),
    Ordinary(Listener),
}

pub(crate) struct Subscriber {
    /// Rises along the chain.
    pub(crate) number: u64,
    pub(crate) range: AddrRange,
    pub(crate) kind: Kind,
}

/// Its readers are the [`event_readers`].
pub(crate) static SUBSCRIBERS: Chain<Subscriber> = Chain(AtomicPtr::new(null_mut()));

/// Publishes an event to every subscriber whose range it overlaps. Inline subscribers have run
/// when it returns.
///
/// Safe to call inside an allocator or a signal handler. It leaves `errno` alone.
#[inline]
pub fn notify(event: Event) {
    let reading = event_readers().enter();
    let mut queue = false;
    for subscriber in SUBSCRIBERS.items(&reading).filter(|it| it.range.overlaps(event.range())) {
        match &subscriber.kind {
            Kind::Inline(inline) => inline.on_event(event),
            Kind::Ordinary(_) => queue = true,
        }
    }
    if queue {
        dispatch::enqueue(event);
    }
}
