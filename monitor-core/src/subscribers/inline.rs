//! The trait of the subscribers that run on the event path.

use crate::Event;
use std::sync::Arc;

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
