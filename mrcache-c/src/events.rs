//! Reporting changes to pages, and hearing of them.

use crate::boundary::args::{Opaque, null, output, reach};
use crate::boundary::error::{Failure, guard, guard_void};
use crate::boundary::sanitizer::{Order, call_program};
use crate::registrar::any::deregistering;
use monitor_core::{Cause, Subscription};
use mrcache_process::heap;
use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;

/// Events may have been missed: anything in the range may have changed.
pub const MRCACHE_CAUSE_UNKNOWN: u32 = 0;
/// The range is unmapped, or moved away.
pub const MRCACHE_CAUSE_UNMAPPED: u32 = 1;
/// The range is newly mapped, perhaps over something else.
pub const MRCACHE_CAUSE_MAPPED: u32 = 2;
/// The mapping stays, and its pages are dropped.
pub const MRCACHE_CAUSE_DISCARDED: u32 = 3;
/// An allocator or a device driver has freed the range.
pub const MRCACHE_CAUSE_FREED: u32 = 4;

/// Keeps a callback subscribed to events.
pub struct mrcache_subscription_t {
    _subscription: Subscription,
}

/// Hears that the pages of a range may have changed, for an MRCACHE_CAUSE_ reason.
/// The range may reach beyond the subscribed one.
pub type mrcache_event_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, addr: *mut c_void, len: usize, cause: u32)>;

/// Subscribing and reporting come before the callbacks that they lead to.
static ASKED: Order = Order::new();
/// Callbacks end before a call that waits for them returns.
static HEARD: Order = Order::new();

fn cause_number(cause: Cause) -> u32 {
    match cause {
        Cause::Unmapped => MRCACHE_CAUSE_UNMAPPED,
        Cause::Mapped => MRCACHE_CAUSE_MAPPED,
        Cause::Discarded => MRCACHE_CAUSE_DISCARDED,
        Cause::Freed => MRCACHE_CAUSE_FREED,
        _ => MRCACHE_CAUSE_UNKNOWN,
    }
}

fn no_dispatch(error: io::Error) -> Failure {
    Failure::system("start delivering events", &error)
}

/// Tells every cache and subscriber that a range is being freed. Call it before the address can
/// be reused. It is how the `manual` monitor learns, and works beside any other.
///
/// Ownership: nothing is kept.
/// Threads: any, also inside an allocator or a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_report(addr: *const c_void, len: usize) {
    ASKED.announce();
    guard_void(|| monitor_core::manual::report(reach(addr, len)));
}

/// Gives a range that is being freed, or has just been, back to its driver: every cache retires its
/// entries there, and deregisters those that no handle holds before this returns. A registration
/// keeps freed GPU memory in use, so an allocator calls this from its free hook. An out-of-memory
/// hook passes (NULL, 0), which asks the GPU drivers about each cached allocation.
/// It goes on after a failure, and returns the first.
///
/// Ownership: handles stay valid.
/// Threads: any, but inside `malloc` or a signal handler use `mrcache_report`. Each cache's
/// background thread does the work, and one that is stuck for a second gives MRCACHE_ERR_STILL_HELD.
/// A cache with `background=off` has its registrar called on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_reclaim_freed(addr: *const c_void, len: usize) -> c_int {
    deregistering(|| guard(|| Ok(mrcache::reclaim_freed(reach(addr, len))?)))
}

/// Calls `callback` soon after each event that overlaps the range; (NULL, SIZE_MAX) is everything.
/// One change may give several events, and a call that fails may give one too. Subscribing starts
/// no monitor: opening a cache does. On failure `*subscription` is null.
///
/// Ownership: `context` must last until `mrcache_unsubscribe` returns.
/// Threads: any. Callbacks run one at a time on a thread of the library, and may do anything.
/// The first may come before this call has returned or has set `*subscription`.
/// A fork waits up to two seconds for a running callback, so that the child inherits no lock from it.
/// A forked child has no such thread until it calls this or `mrcache_wait_for_delivery`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_subscribe(
    addr: *const c_void,
    len: usize,
    callback: mrcache_event_fn,
    context: *mut c_void,
    subscription: *mut *mut mrcache_subscription_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let subscription = unsafe { output(subscription, "subscription", null_mut()) }?;
        let (callback, context) = (callback.ok_or_else(|| null("callback"))?, Opaque::new(context));
        let room = heap::room()?;
        ASKED.announce();
        let made = monitor_core::subscribe(reach(addr, len), move |event| {
            let (range, cause) = (event.range(), cause_number(event.cause()));
            let addr = range.start() as *mut c_void;
            ASKED.observe();
            // SAFETY: the header's rules.
            call_program(|| unsafe { callback(context.get(), addr, range.len(), cause) });
            HEARD.announce();
        });
        let made = mrcache_subscription_t { _subscription: made.map_err(no_dispatch)? };
        *subscription = Box::into_raw(Box::write(room, made));
        Ok(())
    })
}

/// Ends a subscription. After that its callback is not running and will not run; called from
/// inside the callback, it will not run again. Null does nothing.
///
/// Ownership: takes the subscription.
/// Threads: any. It waits for the callback, so hold no lock that the callback takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_unsubscribe(subscription: *mut mrcache_subscription_t) {
    if !subscription.is_null() {
        // SAFETY: `mrcache_subscribe` made the box, and the caller gives it up.
        guard_void(|| drop(unsafe { Box::from_raw(subscription) }));
        HEARD.observe();
    }
}

/// Waits until the subscribers have heard every event published so far.
///
/// Threads: any. Hold no lock that a callback takes. Inside a callback it returns at once.
#[unsafe(no_mangle)]
pub extern "C" fn mrcache_wait_for_delivery() -> c_int {
    guard(|| monitor_core::wait_for_delivery().inspect(|()| HEARD.observe()).map_err(no_dispatch))
}
