//! Subscribing and unsubscribing.

use super::dispatch;
use super::index::Place;
use super::inline::InlineSubscriber;
use super::notify::rescue;
use super::roster::{Callback, INLINE, Inline, Link, ORDINARY};
use crate::{AddrRange, Event};
use mrcache_process::Readers;
use mrcache_process::arm_fork_detection;
use mrcache_process::find_cleanup_list;
use mrcache_process::heap;
use std::{fmt, io};

/// Dropping it unsubscribes. After that the subscriber is not running and will not run;
/// dropped from inside the subscriber, it will not run again.
#[must_use = "dropping a subscription ends it"]
pub struct Subscription(Option<Kind>);

enum Kind {
    Chained(Link),
    Inline(Place<Inline>),
    Ordinary(Place<Callback>),
}

/// Calls `callback` on the dispatch thread soon after each event that overlaps `range`.
///
/// The callback may do anything. If it falls thousands of events behind, one
/// [`Event::ANYTHING`] stands for them. Subscribing starts no monitor and watches nothing. It
/// returns an error when it finds the heap exhausted, but may also abort then, as `Arc::new` does.
///
/// A `fork` waits up to a second for a running callback to return, so that the child inherits no
/// lock from it. A forked child has no dispatch thread. Its next call to `subscribe` or
/// [`wait_for_delivery`](crate::wait_for_delivery) starts one, and inherited subscribers then
/// get an [`Event::ANYTHING`].
pub fn subscribe(
    range: AddrRange,
    callback: impl Fn(Event) + Send + Sync + 'static,
) -> io::Result<Subscription> {
    prepare()?;
    dispatch::start()?;
    Ok(Subscription(Some(Kind::Ordinary(ORDINARY.add(range, heap::boxed(callback)?)?))))
}

/// Calls `subscriber` on the event path for each event that overlaps `range`. To keep a way to
/// it, pass an `Arc` or a `&'static`.
pub fn subscribe_inline(
    range: AddrRange,
    subscriber: impl InlineSubscriber,
) -> io::Result<Subscription> {
    prepare()?;
    let subscriber = heap::boxed(subscriber)?;
    Ok(Subscription(Some(match Link::suits(range) {
        true => Kind::Chained(Link::new(range, subscriber)?),
        false => Kind::Inline(INLINE.add(range, subscriber)?),
    })))
}

fn prepare() -> io::Result<()> {
    find_cleanup_list();
    Readers::rescue_with(rescue);
    arm_fork_detection()
}

impl Drop for Subscription {
    fn drop(&mut self) {
        match self.0.take() {
            Some(Kind::Chained(link)) => drop(link),
            Some(Kind::Inline(place)) => INLINE.remove(place, |_| {}),
            Some(Kind::Ordinary(place)) => ORDINARY.remove(place, dispatch::wait_for_callback),
            None => {}
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
