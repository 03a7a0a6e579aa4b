//! Being libfabric's imported monitor.
//!
//! libfabric's `notify` takes the lock under which its cache calls `malloc`, so the event path
//! never calls it. That path records in a backlog, and the dispatch thread passes the backlog on.
//! Before each hit libfabric asks whether the entry is `valid`, and the answer is no while an
//! event on it is still on its way.

mod backlog;
#[deny(unsafe_code)]
mod feed;
mod import;
mod sys;
#[deny(unsafe_code)]
mod witness;

use crate::fed::{Fed, not_subscribed};
use crate::library::load;
use feed::Feed;
use import::{Imported, Libfabric};
use monitor_core::Refusal;
use mrcache::Config;
use mrcache_process::{Library, PerProcess, at_exit, heap, with_stack_room};
use mrcache_report as report;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use witness::Witness;

/// The monitor that each copy of libfabric has.
static IMPORTED: Fed<Arc<Imported>> = Fed::new();

/// Makes the monitors that `config` chooses the monitor of libfabric's registration caches, for
/// host memory and for the life of the process. libfabric then patches nothing.
///
/// It loads `libfabric.so.1` (1.13 or later) unless the process has it. Call it before the first
/// domain is opened. libfabric takes one such monitor, so it fails if Open MPI or another copy of
/// mrcache was first. After a success, a further call does nothing.
///
/// Only the options that choose what is watched matter in `config`. Memory that cannot be watched is not cached,
/// and in a forked child nothing is.
///
/// It relies on libfabric's check before each hit, which the TID cache of the `opx` provider does
/// not always make: with that provider, set `FI_OPX_TID_DISABLE=1` or do not feed.
///
/// The dispatch thread takes libfabric's locks, and the monitors are asked to watch under them,
/// so this is outside the promise that no monitor takes part in a lock cycle.
pub fn feed_libfabric(config: &Config) -> Result<(), Refusal> {
    refuse_if_overridden()?;
    feed_loaded_libfabric(load(c"libfabric.so.1")?, config)
}

/// As [`feed_libfabric`], for the copy of libfabric that is `library`. A process may have several.
pub fn feed_loaded_libfabric(library: Library, config: &Config) -> Result<(), Refusal> {
    refuse_if_overridden()?;
    let outcome = with_stack_room(|| feed(Libfabric::new(library)?, config));
    outcome.inspect_err(note_refusal)
}

fn refuse_if_overridden() -> Result<(), Refusal> {
    if !sys::is_monitor_chosen() || IMPORTED.iter().next().is_some() {
        return Ok(());
    }
    let why = Refusal::new("FI_MR_CACHE_MONITOR can override an imported monitor: unset it");
    note_refusal(&why);
    report::note_advice("unset FI_MR_CACHE_MONITOR, so that libfabric can be fed");
    Err(why)
}

fn note_refusal(why: &Refusal) {
    report::note_peer("libfabric", heap::text(format_args!("not fed: {why}")));
}

fn feed(libfabric: Libfabric, config: &Config) -> Result<(), Refusal> {
    let is_fed = || IMPORTED.iter().any(|monitor| monitor.serves(libfabric));
    if is_fed() {
        return Ok(());
    }
    let monitor = heap::arc(Imported::new(libfabric, Feed::new(Witness::start(config)?)?))?;
    let subscriptions = monitor.listen().map_err(not_subscribed)?;
    let place = Fed::place(monitor.clone())?;
    // libfabric's import takes no lock, and would refuse the second of two racing callers.
    static IMPORTING: PerProcess<Mutex<()>> = PerProcess::new();
    let alone = IMPORTING.get()?.lock().unwrap_or_else(PoisonError::into_inner);
    if is_fed() {
        return Ok(());
    }
    monitor.import()?;
    std::mem::forget(subscriptions);
    IMPORTED.add(place);
    drop(alone);
    let _ = at_exit(withdraw); // The feed works without it.
    let outcome = fmt::from_fn(move |f| write!(f, "fed; {}", monitor.feed().counts()));
    report::note_peer("libfabric", outcome);
    Ok(())
}

extern "C" fn withdraw() {
    IMPORTED.iter().for_each(|monitor| monitor.withdraw());
}
