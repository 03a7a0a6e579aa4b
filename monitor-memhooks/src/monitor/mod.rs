//! Installing the hooks, and installing them again when libc's code changes.
//!
//! Every step may be repeated, by several threads at once. Only the first start asks the dynamic
//! loader anything, so a request can mend the hooks whatever locks its caller holds.

mod guard;
mod instrumentation;
mod selftest;

use crate::hook::{self, known, loading, patches, tripwire, unread, verdict};
use crate::patch;
use crate::patch::text::{self, Text};
use crate::survey;
use crate::sys::loader::with_code_at_rest;
use crate::sys::maps::with_mappings;
use crate::sys::wrappers::Wrappers;
use guard::Guard;
use monitor_core::{
    AddrRange, BlindSpot, Event, KnownMappings, Monitor, Refusal, Role, Unwatchable, notify,
};
use mrcache_process::{
    Mapping, Published, heap, keep_library_loaded, nap, uncancellable, with_stack_room,
};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

const STOPPED: &str = "the hooks on libc are not installed, or could not be renewed after a change";

pub(crate) struct Memhooks;

/// The guard of hooks that passed the self-test, or nothing while the monitor is stopped. None is
/// ever freed: there is one for each change to libc's code.
static GUARD: Published<Guard> = Published::empty();
static RESIDENT: Published<Resident> = Published::empty();
/// Whether a start has run to its end, in this process or in the one that it was forked from.
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// The code that stays loaded. Its files are read only once, as they may be replaced later.
struct Resident {
    texts: Vec<Text>,
    wrappers: Wrappers,
}

impl Resident {
    /// The code that needs no search. In a static program the texts hold more than libc.
    fn hooked(&self) -> &[Text] {
        if self.wrappers.is_static() { &[] } else { &self.texts }
    }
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
        static HAS_READ: AtomicBool = AtomicBool::new(false);
        ensure_hooks()?;
        if let Some(resident) = RESIDENT.get().filter(|_| !HAS_READ.load(SeqCst)) {
            HAS_READ.fetch_or(uncancellable(|| survey::while_opening(resident.hooked())), SeqCst);
            HAS_STARTED.store(true, SeqCst);
        }
        Ok(())
    }

    fn start_in_request(&self) -> Result<(), Refusal> {
        if HAS_STARTED.load(SeqCst) { ensure_hooks() } else { Err(Refusal::new(STOPPED)) }
    }

    fn watch(&self, _: AddrRange, role: Role) -> Result<(), Unwatchable> {
        if role != Role::Backup {
            verdict::note_reliance();
        }
        match GUARD.get() {
            Some(guard) if guard.holds() || mend(guard) => {
                catch_up();
                Ok(())
            }
            _ => Err(Unwatchable::stopped(STOPPED)),
        }
    }

    fn resolve_doubt(&self) {
        catch_up();
    }

    fn blind_spot(&self) -> Option<BlindSpot> {
        verdict::blind_spot()
    }

    fn known_mappings(&self) -> Option<&dyn KnownMappings> {
        Some(&known::Known)
    }
}

fn ensure_hooks() -> Result<(), Refusal> {
    match GUARD.get() {
        Some(guard) if guard.holds() => Ok(()),
        broken => renew(broken),
    }
}

/// Sees to it that unread code is being read.
#[inline]
fn catch_up() {
    if let Some(resident) = RESIDENT.get().filter(|_| HAS_STARTED.load(SeqCst)) {
        survey::catch_up(resident.hooked());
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
    let Resident { texts, wrappers } = RESIDENT.get().map_or_else(find_resident, Ok)?;
    let trips = wait_for_other_patchers(texts)?;
    with_code_at_rest(|mappings| {
        // SAFETY: these stay loaded.
        Ok(unsafe { patch::apply(texts, &wrappers.entries(), mappings) }?)
    })?;
    if tripwire::has_lost_patches() {
        unread::add_all();
    }

    // The self-test vouches only for the bytes that were there before it began.
    let guard = Guard::new(texts, wrappers, trips)?;
    selftest::run(wrappers)?;
    Ok(guard)
}

/// Does all that is needed only once. It takes the dynamic loader's lock.
fn find_resident() -> Result<&'static Resident, Refusal> {
    instrumentation::refuse_if_present()?;
    keep_library_loaded()?;
    let wrappers = Wrappers::find()?;
    hook::learn_about_the_kernel();
    let texts = with_code_at_rest(|mappings| {
        let mut texts = text::resident(mappings, wrappers.anchors())?;
        for text in texts.iter_mut().filter(|_| wrappers.is_static()) {
            survey::drop_doubtful_sites(text, mappings)?;
        }
        Ok(texts)
    })?;
    for code in texts.iter().map(Text::range) {
        patches::add_resident(code);
        if wrappers.loader().is_some_and(|addr| code.contains(AddrRange::saturating(addr, 1))) {
            loading::follow_loader(code, survey::while_loading)?;
        }
    }
    Ok(RESIDENT.get_or_set(heap::boxed(Resident { texts, wrappers })?))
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
