//! Subscribing and unsubscribing.

use super::dispatch;
use super::inline::InlineSubscriber;
use super::list::{Callback, INLINE, Inline, ORDINARY};
use super::member::Member;
use super::notify::rescue;
use crate::{AddrRange, Event};
use mrcache_process::{Readers, arm_fork_detection, find_cleanup_list, heap};
use std::{fmt, io};
use triomphe::Arc;

/// Dropping it unsubscribes. After that the subscriber is not running and will not run;
/// dropped from inside the subscriber, it will not run again.
#[must_use = "dropping a subscription ends it"]
pub struct Subscription(Option<Kind>);

enum Kind {
    Inline(Arc<Member<Inline>>),
    Ordinary(Arc<Member<Callback>>),
}

/// Calls `callback` on the dispatch thread soon after each event that overlaps `range`.
///
/// The callback may do anything. If it falls thousands of events behind, one
/// [`Event::ANYTHING`] stands for them. Subscribing starts no monitor and watches nothing. It
/// returns an error when it finds the heap exhausted.
///
/// A `fork` waits up to two seconds for a running callback to return, so that the child inherits no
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
    Ok(Subscription(Some(Kind::Inline(INLINE.add(range, heap::boxed(subscriber)?)?))))
}

fn prepare() -> io::Result<()> {
    find_cleanup_list();
    Readers::rescue_with(rescue);
    arm_fork_detection()
}

impl Drop for Subscription {
    fn drop(&mut self) {
        match self.0.take() {
            Some(Kind::Inline(member)) => INLINE.remove(member, |_| {}),
            Some(Kind::Ordinary(member)) => ORDINARY.remove(member, dispatch::wait_for_callback),
            None => {}
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
