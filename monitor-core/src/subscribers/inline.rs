//! The trait of the subscribers that run on the event path.

use crate::{AddrRange, Event};
use std::sync::Arc;

/// A subscriber that runs inside the call that changes the pages.
///
/// # Safety
///
/// The methods run inside `free` under the allocator's lock, on dying threads, in signal
/// handlers, after `fork`, and on many threads at once. They must not allocate, lock, wait, log,
/// panic, change `errno`, touch thread-local storage, or change any mapping.
pub unsafe trait InlineSubscriber: Send + Sync + 'static {
    /// Records an event that overlaps the subscribed range.
    fn on_event(&self, event: Event);

    /// Hears that pages in the subscribed range are about to be dropped in place. The event comes
    /// only after the call, and never if a signal handler jumps out of that. A subscriber that must
    /// not miss it even then acts here as well.
    #[inline]
    fn before_discard(&self, _range: AddrRange) {}
}

// SAFETY: it only calls one.
unsafe impl<S: InlineSubscriber + ?Sized> InlineSubscriber for Arc<S> {
    #[inline]
    fn on_event(&self, event: Event) {
        S::on_event(self, event);
    }

    #[inline]
    fn before_discard(&self, range: AddrRange) {
        S::before_discard(self, range);
    }
}

// SAFETY: it only calls one.
unsafe impl<S: InlineSubscriber + ?Sized> InlineSubscriber for &'static S {
    #[inline]
    fn on_event(&self, event: Event) {
        S::on_event(self, event);
    }

    #[inline]
    fn before_discard(&self, range: AddrRange) {
        S::before_discard(self, range);
    }
}
