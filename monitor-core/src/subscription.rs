//! Subscribing and unsubscribing.

use crate::dispatch::{self, Listener};
use crate::fork::arm_fork_detection;
use crate::inline::{self, InlineSubscriber, Item};
use crate::{AddrRange, Event};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

/// Dropping it unsubscribes. After that the subscriber is not running and will not run;
/// dropped from inside the subscriber, it will not run again.
#[must_use = "dropping a subscription ends it"]
pub struct Subscription {
    id: u64,
    listener: Option<Arc<Listener>>,
}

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
    let listener = dispatch::add(range, Box::new(callback))?;
    Ok(Subscription { id: add_item(range, None), listener: Some(listener) })
}

/// Calls `subscriber` on the event path for each event that overlaps `range`.
pub fn subscribe_inline(
    range: AddrRange,
    subscriber: Arc<dyn InlineSubscriber>,
) -> io::Result<Subscription> {
    arm_fork_detection()?;
    Ok(Subscription { id: add_item(range, Some(subscriber)), listener: None })
}

fn add_item(range: AddrRange, subscriber: Option<Arc<dyn InlineSubscriber>>) -> u64 {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Relaxed);
    inline::edit(|items| items.push(Item { id, range, subscriber }));
    id
}

impl Drop for Subscription {
    fn drop(&mut self) {
        inline::edit(|items| items.retain(|item| item.id != self.id));
        if let Some(listener) = &self.listener {
            dispatch::remove(listener);
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
