//! Starting, and noticing that UCX no longer owns the hooks.
//!
//! There is no lock here. Every step may be repeated, by several threads at once.

use crate::entries::Entries;
use crate::sys::{Turn, Ucm};
use crate::{changes, selftest};
use monitor_core::internal::keep_library_loaded;
use monitor_core::{AddrRange, Event, Monitor, Refusal, Role, Unwatchable, notify, page_size};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

const STOPPED: Unwatchable =
    Unwatchable::stopped("UCX's hooks are not in use, or another patcher has turned them off");

pub(crate) struct Ucx;

/// What passed the self-test, or null while the monitor is not running. Never freed.
static PROVEN: AtomicPtr<Entries> = AtomicPtr::new(null_mut());
/// The libucm that has our handlers.
static HEARD_BY: AtomicUsize = AtomicUsize::new(0);

#[inline]
fn proven() -> Option<&'static Entries> {
    // SAFETY: null, or a box that is never freed.
    unsafe { PROVEN.load(Acquire).as_ref() }
}

impl Monitor for Ucx {
    fn name(&self) -> &'static str {
        "ucx"
    }

    fn start(&self) -> Result<(), Refusal> {
        if proven().is_some_and(Entries::are_unchanged) { Ok(()) } else { prove() }
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        let entries = proven().ok_or(STOPPED)?;
        if entries.are_unchanged() { Ok(()) } else { prove().map_err(|_| STOPPED) }
    }

    /// UCX does not hook `mprotect`, so nothing announces a later patcher: each hit has to look.
    fn is_deferred(&self) -> bool {
        true
    }

    fn settle(&self, _: Role) -> bool {
        if proven().is_some_and(|entries| !entries.are_unchanged()) {
            // The request becomes a miss, and its `watch` decides whether the monitor goes on.
            notify(Event::ANYTHING);
        }
        true
    }
}

#[cold]
fn prove() -> Result<(), Refusal> {
    let outcome = listen();
    if proven().is_some_and(|entries| outcome.is_err() || !entries.are_unchanged()) {
        notify(Event::ANYTHING);
    }
    let (entries, outcome) = match outcome {
        Ok(entries) => (Box::into_raw(Box::new(entries)), Ok(())),
        Err(why) => (null_mut(), Err(why)),
    };
    PROVEN.store(entries, Release);
    outcome
}

fn listen() -> Result<Entries, Refusal> {
    let ucm = Ucm::find()?;
    // The self-test vouches only for the bytes that were there before it began.
    let entries = Entries::read()?;
    keep_library_loaded();
    selftest::run(&ucm, &entries)?;
    if HEARD_BY.load(Acquire) != ucm.id() {
        page_size(); // The handlers need it, and must not be the first to ask.
        // SAFETY: the handlers take no context, and this library stays loaded. Threads that race
        // here add them twice, which only repeats events.
        unsafe {
            ucm.add(Turn::Before, changes::before, null())?;
            ucm.add(Turn::After, changes::after, null())?;
        }
        HEARD_BY.store(ucm.id(), Release);
    }
    Ok(entries)
}
