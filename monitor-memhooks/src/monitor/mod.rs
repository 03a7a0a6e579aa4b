//! Installing the hooks, and installing them again when libc's code changes.
//!
//! Every step may be repeated, by several threads at once. Only listing and patching take a lock.

mod guard;
mod instrumentation;
mod selftest;

use crate::hook::{self, tripwire};
use crate::patch;
use crate::patch::text::{self, Text};
use crate::sys::loader::with_code_at_rest;
use crate::sys::maps::with_mappings;
use crate::sys::wrappers::Wrappers;
use guard::Guard;
use monitor_core::internal::{Mapping, heap, keep_library_loaded, nap, without_forks};
use monitor_core::{AddrRange, Event, Monitor, Refusal, Role, Unwatchable, notify};
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

const STOPPED: &str = "the hooks on libc are not installed, or could not be renewed after a change";

pub(crate) struct Memhooks;

/// The guard of hooks that passed the self-test, or null while the monitor is stopped. None is
/// ever freed: there is one for each change to libc's code.
static GUARD: AtomicPtr<Guard> = AtomicPtr::new(null_mut());

#[inline]
fn current() -> Option<&'static Guard> {
    // SAFETY: null, or a box that is never freed.
    unsafe { GUARD.load(Acquire).as_ref() }
}

impl Monitor for Memhooks {
    fn name(&self) -> &'static str {
        crate::NAME
    }

    fn rank(&self) -> Option<u32> {
        Some(100)
    }

    fn reports_reuse(&self) -> bool {
        true
    }

    fn start(&self) -> Result<(), Refusal> {
        match current() {
            Some(guard) if guard.holds() => Ok(()),
            broken => renew(broken),
        }
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        match current() {
            Some(guard) if guard.holds() || mend(guard) => Ok(()),
            _ => Err(Unwatchable::stopped(STOPPED)),
        }
    }
}

/// Keeps the refusal, and its destructor, out of `watch`.
#[cold]
#[inline(never)]
fn mend(broken: &'static Guard) -> bool {
    renew(Some(broken)).is_ok()
}

/// `broken` is the guard that was found not to hold, if the monitor was running.
#[cold]
fn renew(broken: Option<&'static Guard>) -> Result<(), Refusal> {
    let outcome = uncancellable(install).and_then(|guard| Ok(heap::boxed(guard)?));
    // Calls may have gone unheard until now, even if the code is as it was by now. This is out
    // before any miss gets past the new guard, or is told that the monitor has stopped.
    if broken.is_some() || current().is_some_and(|guard| !guard.holds()) {
        notify(Event::ANYTHING);
        match &outcome {
            Ok(_) => tracing::info!("libc's code has changed; the hooks still work"),
            Err(reason) => tracing::warn!(%reason, "the hooks on libc no longer work"),
        }
    }
    match outcome {
        Ok(guard) => GUARD.store(heap::publish(guard), Release),
        Err(reason) => {
            // If another thread has succeeded meanwhile, the monitor runs on under its guard.
            let broken = broken.map_or(null_mut(), |guard| std::ptr::from_ref(guard).cast_mut());
            _ = GUARD.compare_exchange(broken, null_mut(), AcqRel, Acquire);
            return Err(reason);
        }
    }
    Ok(())
}

/// Cancelling a thread unwinds it, which Rust does not allow for, and which would leave forks
/// held off.
fn uncancellable<T>(body: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    let mut old = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old);
    let result = body();
    pthread_setcancelstate(old, &mut 0);
    result
}

fn install() -> Result<Guard, Refusal> {
    instrumentation::refuse_if_present()?;
    keep_library_loaded()?;
    let wrappers = without_forks(Wrappers::find)?;
    hook::learn_page_sizes();
    let resident = resident(&wrappers)?;
    resident.iter().for_each(|text| tripwire::cover(text.range()));
    let trips = wait_for_other_patchers(resident)?;

    // SAFETY: these stay loaded, and we have the lock.
    with_code_at_rest(|mappings| unsafe { patch::apply(resident, &wrappers, mappings) })?;
    // Now that the loader is hooked, a library that this list misses trips the wire.
    with_code_at_rest(|mappings| {
        let others = text::others(mappings, resident)?;
        // SAFETY: these were listed under the lock, which we still have.
        unsafe { patch::apply(&others, &wrappers, mappings) }
    })?;

    // The self-test vouches only for the bytes that were there before it began.
    let guard = Guard::new(resident, &wrappers, trips)?;
    selftest::run(&wrappers)?;
    Ok(guard)
}

/// The code that stays loaded. Its files are read only once, as they may be replaced later.
fn resident(wrappers: &Wrappers) -> Result<&'static [Text], Refusal> {
    static TEXTS: AtomicPtr<Vec<Text>> = AtomicPtr::new(null_mut());
    if TEXTS.load(Acquire).is_null() {
        with_code_at_rest(|mappings| {
            if TEXTS.load(Acquire).is_null() {
                let texts = heap::boxed(text::resident(mappings, wrappers.anchors())?)?;
                TEXTS.store(heap::publish(texts), Release);
            }
            Ok(())
        })?;
    }
    // SAFETY: it is set by now, to a box that is never freed.
    Ok(unsafe { &*TEXTS.load(Acquire) })
}

/// Another patcher changes one wrapper after another, and the first change sends every thread
/// that misses here. Swapping a page under it, or calling a wrapper that it is half way through,
/// would crash. So this waits until it has gone quiet, or has plainly left the code writable.
/// Returns the tripwire's count at that time.
fn wait_for_other_patchers(resident: &[Text]) -> Result<u64, Refusal> {
    const QUIET: Duration = Duration::from_millis(20);
    let is_open = |mapping: &Mapping<'_>| {
        mapping.writable && resident.iter().any(|text| text.range().overlaps(mapping.range))
    };
    let mut seen = 0;
    for _ in 0..100 {
        let is_writable = with_mappings(|mappings| Ok(mappings.iter().any(is_open)))?;
        let before = std::mem::replace(&mut seen, tripwire::trips());
        if before == seen && !is_writable {
            break;
        }
        nap(QUIET);
    }
    Ok(seen)
}
