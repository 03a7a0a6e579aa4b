//! Lets hooks tell the monitors that listen to the kernel about a `munmap` that the hooks report
//! themselves, so that the call need not also wait for those monitors' threads. On the event path.

use crate::AddrRange;
use mrcache_process::Listeners;

static LISTENERS: Listeners<AddrRange> = Listeners::new();

/// Has [`before_munmap`] call `listener` from now on, so that a monitor can end its watch on pages
/// whose unmapping is reported anyway. Adding a listener again does nothing.
///
/// It returns `false` if eight others are listening, and the monitor then hears of these calls as
/// it does of any other.
///
/// # Safety
///
/// The listener runs inside `free` and in signal handlers. It must keep the rules of an
/// [`InlineSubscriber`](crate::InlineSubscriber).
pub unsafe fn on_munmap(listener: fn(AddrRange)) -> bool {
    LISTENERS.add(listener)
}

/// Tells the listeners of [`on_munmap`] that the calling thread is about to unmap `range`. The
/// caller has published an event on it, and will publish another after the call, whatever the result.
#[inline]
pub fn before_munmap(range: AddrRange) {
    LISTENERS.call(range);
}
