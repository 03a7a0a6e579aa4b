//! Installing the hooks, and installing them again when libc's code changes.
//!
//! Every step may be repeated, by several threads at once. Only listing and patching take a lock.

mod guard;
mod instrumentation;
mod selftest;

use crate::hook::{self, known, news, tripwire};
use crate::patch;
use crate::patch::text::{self, Text};
use crate::survey::{self, Budget};
use crate::sys::loader::{uncancellable, with_code_at_rest};
use crate::sys::maps::with_mappings;
use crate::sys::wrappers::Wrappers;
use guard::Guard;
use monitor_core::{
    AddrRange, BlindSpot, Event, KnownMappings, Monitor, Refusal, Role, Unwatchable, notify,
};
use mrcache_process::{
    Mapping, Published, heap, keep_library_loaded, nap, with_stack_room,
};
use std::time::Duration;

const STOPPED: &str = "the hooks on libc are not installed, or could not be renewed after a change";

pub(crate) struct Memhooks;

/// The guard of hooks that passed the self-test, or nothing while the monitor is stopped. None is
/// ever freed: there is one for each change to libc's code.
static GUARD: Published<Guard> = Published::empty();
static RESIDENT: Published<Resident> = Published::empty();

/// The code that stays loaded. Its files are read only once, as they may be replaced later.
struct Resident {
    texts: Vec<Text>,
    /// Whether the texts hold more than libc and the loader, and so have to be surveyed as well.
    is_static: bool,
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
        match GUARD.get() {
            Some(guard) if guard.holds() => {}
            broken => renew(broken)?,
        }
        catch_up(Budget::START);
        Ok(())
    }

    fn watch(&self, _: AddrRange, role: Role) -> Result<(), Unwatchable> {
        if role != Role::Backup {
            survey::note_reliance();
        }
        match GUARD.get() {
            Some(guard) if guard.holds() || mend(guard) => {
                catch_up(Budget::REQUEST);
                Ok(())
            }
            _ => Err(Unwatchable::stopped(STOPPED)),
        }
    }

    fn resolve_doubt(&self) {
        catch_up(Budget::REQUEST);
    }

    fn blind_spot(&self) -> Option<BlindSpot> {
        survey::blind_spot()
    }

    fn known_mappings(&self) -> Option<&dyn KnownMappings> {
        Some(&known::Known)
    }
}

/// Surveys what has come into the process, if anything has.
#[inline]
fn catch_up(budget: Budget) {
    if (!news::is_surveyed() || news::holds_up_hits())
        && let Some(resident) = RESIDENT.get()
    {
        let hooked = if resident.is_static { &[] } else { &resident.texts[..] };
        with_stack_room(|| uncancellable(|| survey::step(hooked, budget)));
    }
}

/// Keeps the refusal, and its destructor, out of `watch`.
#[cold]
#[inline(never)]
fn mend(broken: &'static Guard) -> bool {
    with_stack_room(|| renew(Some(broken)).is_ok())
}

/// `broken` is the guard that was found not to hold, if the monitor was running.
#[cold]
fn renew(broken: Option<&'static Guard>) -> Result<(), Refusal> {
    let outcome = uncancellable(install).and_then(|guard| Ok(heap::boxed(guard)?));
    known::forget();
    // Calls may have gone unheard until now, even if the code is as it was by now. This is out
    // before any miss gets past the new guard, or is told that the monitor has stopped.
    if broken.is_some() || GUARD.get().is_some_and(|guard| !guard.holds()) {
        notify(Event::ANYTHING);
        match &outcome {
            Ok(_) => mrcache_log::info!("libc's code has changed; the hooks still work"),
            Err(reason) => mrcache_log::warn!(%reason, "the hooks on libc no longer work"),
        }
    }
    match outcome {
        Ok(guard) => _ = GUARD.replace(Some(guard)),
        Err(reason) => {
            // If another thread has succeeded meanwhile, the monitor runs on under its guard.
            broken.into_iter().for_each(|broken| GUARD.withdraw(broken));
            return Err(reason);
        }
    }
    Ok(())
}

fn install() -> Result<Guard, Refusal> {
    instrumentation::refuse_if_present()?;
    keep_library_loaded()?;
    let wrappers = Wrappers::find()?;
    hook::learn_about_the_kernel();
    let resident = resident(&wrappers)?;
    resident.iter().for_each(|text| tripwire::cover(text.range()));
    let trips = wait_for_other_patchers(resident)?;

    let entries = wrappers.entries();
    // SAFETY: these stay loaded, and we have the lock.
    with_code_at_rest(|mappings| Ok(unsafe { patch::apply(resident, &entries, mappings) }?))?;
    // Now that the loader is hooked, a library that this list misses trips the wire.
    with_code_at_rest(|mappings| {
        let others = text::others(mappings, resident)?;
        // SAFETY: these were listed under the lock, which we still have.
        Ok(unsafe { patch::apply(&others, &entries, mappings) }?)
    })?;

    // The self-test vouches only for the bytes that were there before it began.
    let guard = Guard::new(resident, &wrappers, trips)?;
    selftest::run(&wrappers)?;
    Ok(guard)
}

fn resident(wrappers: &Wrappers) -> Result<&'static [Text], Refusal> {
    if let Some(resident) = RESIDENT.get() {
        return Ok(&resident.texts);
    }
    with_code_at_rest(|mappings| match RESIDENT.get() {
        Some(resident) => Ok(&resident.texts[..]),
        None => {
            let mut texts = text::resident(mappings, wrappers.anchors())?;
            for text in texts.iter_mut().filter(|_| wrappers.is_static()) {
                survey::drop_doubtful_sites(text, mappings)?;
            }
            let resident = heap::boxed(Resident { texts, is_static: wrappers.is_static() })?;
            Ok(&RESIDENT.get_or_set(resident).texts[..])
        }
    })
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
