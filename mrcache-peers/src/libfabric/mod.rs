//! Being libfabric's imported monitor.
//!
//! libfabric's `notify` takes the lock under which its cache calls `malloc`, so the event path
//! never calls it. That path marks an entry of ours stale, and a thread of ours tells libfabric.
//! Before each hit libfabric asks whether the entry is `valid`, so it uses no stale one meanwhile.

#[deny(unsafe_code)]
mod entries;
#[deny(unsafe_code)]
mod feed;
mod import;
mod sys;

pub use import::Libfabric;

use crate::fed::Fed;
use crate::library::load;
use feed::Feed;
use import::Imported;
use monitor_core::Refusal;
use mrcache::Config;
use mrcache_process::{PerProcess, at_exit, heap, keep_library_loaded, lock, with_stack_room};
use mrcache_report::{self as report, State, Status};
use mrcache_watch::Watcher;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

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
/// A provider that is a plug-in, as all of Intel MPI's are, has a monitor of its own, which only
/// `mrcache-run` can replace.
///
/// The feed relies on libfabric's check before each hit, which the TID cache of the `opx` provider
/// does not always make: with that provider, turn its TID cache off or do not feed.
///
/// A thread of ours takes libfabric's locks, and the monitors are asked to watch under them,
/// so this is outside the promise that no monitor takes part in a lock cycle.
pub fn feed_libfabric(config: &Config) -> Result<(), Refusal> {
    if IMPORTED.iter().next().is_none() {
        refuse_if_monitor_is_chosen()?;
    }
    let feed = || {
        let libfabric = Libfabric::library(load(c"libfabric.so.1")?)?;
        feed_libfabric_copy(libfabric, "libfabric.so.1", || {
            let watcher = config.start_watcher().map_err(|why| Refusal::new(heap::text(why)))?;
            let watcher = Some(watcher).filter(Watcher::watches_host_memory);
            watcher.ok_or(Refusal::new("no monitor for host memory runs with these options"))
        })
    };
    feed().inspect_err(note_refusal)
}

/// Fails if the user has named one of libfabric's own monitors, and has the report say so.
pub fn refuse_if_monitor_is_chosen() -> Result<(), Refusal> {
    let Some(chosen) = sys::chosen_monitor() else { return Ok(()) };
    // A provider that cannot be fed is no worse off without this setting, which is its default.
    if chosen == "memhooks" {
        report::note_advice("unset FI_MR_CACHE_MONITOR, so that libfabric can be fed");
    }
    let why = format_args!("FI_MR_CACHE_MONITOR={chosen} takes the place of our monitor");
    Err(Refusal::new(heap::text(why))).inspect_err(note_refusal)
}

fn note_refusal(why: &Refusal) {
    let status = Status::new(State::NotFed, why);
    report::note_peer("libfabric", "", move || status.clone());
}

/// Gives one copy of libfabric the monitors that `start` starts, unless it is fed already. If they
/// watch nothing, it caches nothing. After a success the report lists the copy under `name`.
pub fn feed_libfabric_copy(
    libfabric: Libfabric,
    name: impl Display,
    start: impl FnOnce() -> Result<Watcher, Refusal>,
) -> Result<(), Refusal> {
    with_stack_room(|| feed(libfabric, name, start))
}

fn feed(
    libfabric: Libfabric,
    name: impl Display,
    start: impl FnOnce() -> Result<Watcher, Refusal>,
) -> Result<(), Refusal> {
    let is_fed = || IMPORTED.iter().any(|monitor| monitor.serves(libfabric));
    if is_fed() {
        return Ok(());
    }
    keep_library_loaded()?;
    let watcher = start()?;
    watcher.names().for_each(report::note_monitor);
    let monitor = heap::arc(Imported::new(libfabric, Feed::new(watcher, sys::cache_size())?))?;
    let place = Fed::place(monitor.clone())?;
    // libfabric's import takes no lock, and would refuse the second of two racing callers.
    static IMPORTING: PerProcess<Mutex<()>> = PerProcess::new();
    let alone = lock(IMPORTING.get()?);
    if is_fed() {
        return Ok(());
    }
    monitor.import()?;
    IMPORTED.add(place);
    drop(alone);
    let _ = at_exit(withdraw); // The feed works without it.
    report::note_peer("libfabric", name, move || monitor.feed().status());
    Ok(())
}

/// Tells each copy of libfabric what our thread has yet to tell it. Call it as libfabric registers
/// memory, which it does without its lock. News that came later could cost it that registration.
pub fn catch_up_libfabric() {
    IMPORTED.iter().for_each(|monitor| monitor.deliver());
}

extern "C" fn withdraw() {
    IMPORTED.iter().for_each(|monitor| monitor.withdraw());
}
