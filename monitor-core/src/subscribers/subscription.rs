//! Subscribing and unsubscribing.

use crate::fork::{Turns, arm_fork_detection, event_readers, outwait_forks};
use crate::os::heap;
use crate::subscribers::chain::Node;
use crate::subscribers::dispatch::{self, Listener};
use crate::subscribers::inline::{InlineSubscriber, Kind, SUBSCRIBERS, Subscriber};
use crate::{AddrRange, Event};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

static WRITERS: Turns = Turns::new();

/// Dropping it unsubscribes. After that the subscriber is not running and will not run;
/// dropped from inside the subscriber, it will not run again.
#[must_use = "dropping a subscription ends it"]
pub struct Subscription(NonNull<Node<Subscriber>>);

// SAFETY: it owns a box, whose contents are `Send + Sync`.
unsafe impl Send for Subscription {}
// SAFETY: as above.
unsafe impl Sync for Subscription {}

/// Calls `callback` on the dispatch thread soon after each event that overlaps `range`.
///
/// The callback may do anything. If it falls thousands of events behind, one
/// [`Event::ANYTHING`] stands for them. Subscribing starts no monitor and watches nothing.
///
/// A forked child has no dispatch thread. Its next call to `subscribe` or
/// [`wait_for_delivery`](crate::wait_for_delivery) starts one, and inherited subscribers then
/// get an [`Event::ANYTHING`].
pub fn subscribe(
    range: AddrRange,
    callback: impl Fn(Event) + Send + Sync + 'static,
) -> io::Result<Subscription> {
    arm_fork_detection()?;
    dispatch::start()?;
    add(range, Kind::Ordinary(Listener::new(heap::boxed(callback)?)))
}

/// Calls `subscriber` on the event path for each event that overlaps `range`. To keep a way to
/// it, pass an `Arc` or a `&'static`.
pub fn subscribe_inline(
    range: AddrRange,
    subscriber: impl InlineSubscriber,
) -> io::Result<Subscription> {
    arm_fork_detection()?;
    add(range, Kind::Inline(heap::boxed(subscriber)?))
}

fn add(range: AddrRange, kind: Kind) -> io::Result<Subscription> {
    static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);
    let room = heap::room()?;
    Ok(WRITERS.take(|| {
        let subscriber = Subscriber { number: LAST_NUMBER.fetch_add(1, Relaxed) + 1, range, kind };
        let node = NonNull::from(Box::leak(Box::write(room, Node::new(subscriber))));
        outwait_forks();
        // SAFETY: the node is new, and only the subscription's `drop` frees it.
        unsafe { SUBSCRIBERS.link(node) };
        Subscription(node)
    }))
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: it is our turn, and our node.
        WRITERS.take(|| unsafe { SUBSCRIBERS.unlink(self.0) });
        event_readers().wait();
        outwait_forks();
        // SAFETY: it is our box, which no reader can find now. Only the dispatch thread can still
        // have it, and the listener says when it has not.
        unsafe {
            if let Kind::Ordinary(listener) = &self.0.as_ref().item.kind
                && !listener.finish()
            {
                return;
            }
            drop(Box::from_raw(self.0.as_ptr()));
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
