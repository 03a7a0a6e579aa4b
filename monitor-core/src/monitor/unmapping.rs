//! Lets hooks tell the monitors that listen to the kernel about a `munmap` that the hooks report
//! themselves, so that the call need not also wait for those monitors' threads. On the event path.

use crate::AddrRange;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// The listeners' function pointers. The places are filled from the front, and never emptied.
static LISTENERS: [AtomicPtr<()>; 8] = [const { AtomicPtr::new(null_mut()) }; _];

/// Has [`before_munmap`] call `listener` from now on, so that a monitor can end its watch on pages
/// whose unmapping is reported anyway. Adding a listener again does nothing.
///
/// It returns `false` if eight others are listening, and the monitor then hears of these calls as
/// it does of any other. The listener runs inside `free` and in signal handlers, so it must not
/// allocate, lock, wait, log, panic or change `errno`.
pub fn on_munmap(listener: fn(AddrRange)) -> bool {
    let listener = listener as *mut ();
    LISTENERS.iter().any(|place| {
        let taken_by = place.compare_exchange(null_mut(), listener, AcqRel, Acquire).err();
        taken_by.is_none_or(|other| other == listener)
    })
}

/// Tells the listeners of [`on_munmap`] that the calling thread is about to unmap `range`. The
/// caller has published an event on it, and will publish another after the call, whatever the result.
#[inline]
pub fn before_munmap(range: AddrRange) {
    for listener in LISTENERS.iter().map(|place| place.load(Acquire)).take_while(|it| !it.is_null())
    {
        // SAFETY: only `on_munmap` stores, and it stores such a function.
        let listener = unsafe { std::mem::transmute::<*mut (), fn(AddrRange)>(listener) };
        listener(range);
    }
}
