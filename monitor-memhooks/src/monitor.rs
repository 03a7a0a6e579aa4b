//! Installing the hooks, and installing them again when libc's code changes.
//!
//! There is no lock here. Every step may be repeated, by several threads at once.

use crate::guard::Guard;
use crate::text::{self, Text};
use crate::wrappers::Wrappers;
use crate::{changes, forks, instrumentation, patch, selftest, tripwire};
use monitor_core::internal::{keep_library_loaded, nap};
use std::time::Duration;
use monitor_core::{AddrRange, Event, Monitor, Refusal, Role, Unwatchable, notify};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

const STOPPED: &str = "the hooks on libc are not installed, or another patcher has disabled them";

pub(crate) struct Memhooks;

/// Hooks that passed the self-test. Never freed: there is one for each change to libc's code.
struct Installation {
    /// The code that stays loaded, so that its files are read only once.
    resident: Vec<Text>,
    guard: Guard,
}

static LATEST: AtomicPtr<Installation> = AtomicPtr::new(null_mut());
static RUNNING: AtomicBool = AtomicBool::new(false);

fn latest() -> Option<&'static Installation> {
    // SAFETY: null, or a box that is never freed.
    unsafe { LATEST.load(Acquire).as_ref() }
}

fn is_intact() -> bool {
    latest().is_some_and(|installation| installation.guard.holds())
}

impl Monitor for Memhooks {
    fn name(&self) -> &'static str {
        crate::NAME
    }

    fn start(&self) -> Result<(), Refusal> {
        if RUNNING.load(Acquire) && is_intact() { Ok(()) } else { renew() }
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        if RUNNING.load(Acquire) && (is_intact() || renew().is_ok()) {
            Ok(())
        } else {
            Err(Unwatchable::stopped(STOPPED))
        }
    }
}

#[cold]
fn renew() -> Result<(), Refusal> {
    let outcome = install();
    if outcome.is_err() {
        RUNNING.store(false, Release);
    }
    // Calls may have gone unheard until now. No miss gets past `watch` before this is out.
    if latest().is_some_and(|previous| outcome.is_err() || !previous.guard.holds())
    {
        notify(Event::ANYTHING);
        match &outcome {
            Ok(_) => tracing::info!("libc's code has changed; the hooks still work"),
            Err(reason) => tracing::warn!(%reason, "the hooks on libc no longer work"),
        }
    }
    LATEST.store(Box::into_raw(Box::new(outcome?)), Release);
    RUNNING.store(true, Release);
    Ok(())
}

fn install() -> Result<Installation, Refusal> {
    instrumentation::refuse_if_present()?;
    let wrappers = forks::held_off(|| {
        keep_library_loaded();
        Wrappers::find()
    });
    changes::learn_page_sizes();
    let resident = match latest() {
        Some(installation) => installation.resident.clone(),
        None => forks::held_off(|| text::resident(&wrappers.anchors()))?,
    };
    resident.iter().for_each(|text| tripwire::cover(text.range));
    wait_for_other_patchers(&resident)?;

    // Once the loader is hooked, the tripwire counts each library that the list below may miss.
    forks::held_off(|| patch::apply(&resident, &wrappers))?;
    let loads = tripwire::loads();
    forks::held_off(|| patch::apply(&text::others(&resident)?, &wrappers))?;

    // The self-test vouches only for the bytes that were there before it began.
    let guard = Guard::new(&resident, &wrappers, loads);
    selftest::run(&wrappers)?;
    Ok(Installation { resident, guard })
}

/// Another patcher changes one wrapper after another, and the first change sends every thread
/// that misses here. Swapping a page under it, or calling a wrapper that it is half way through,
/// would crash. So this waits until it has gone quiet, or has plainly left the code writable.
fn wait_for_other_patchers(resident: &[Text]) -> Result<(), Refusal> {
    const QUIET: Duration = Duration::from_millis(20);
    let is_open = |mapping: &text::Mapping| {
        mapping.is_writable && resident.iter().any(|text| text.range.overlaps(mapping.range))
    };
    let mut seen = 0;
    for _ in 0..100 {
        let is_writable = text::mappings()?.iter().any(is_open);
        let changes = tripwire::protection_changes();
        if std::mem::replace(&mut seen, changes) == changes && !is_writable {
            break;
        }
        nap(QUIET);
    }
    Ok(())
}
