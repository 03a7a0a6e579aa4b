//! What the caches of one process share. A forked child starts with none of it.

use crate::base::list::address;
use crate::engine::nesting::Nesting;
use crate::engine::store::Store;
use monitor_core::internal::heap::NoMemory;
use monitor_core::internal::{Grace, PerProcess, Readers, at_exit, kernel_version, nap};
use monitor_core::{Event, notify};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, iter};

#[derive(Default)]
pub(crate) struct Process {
    /// The newest store. Each leads to the one before, and none is ever freed.
    newest: AtomicPtr<Store>,
    /// The bytes kept by the caches that share the default bound.
    pub(crate) shared_bytes: AtomicUsize,
    /// Moves whenever something has been deregistered.
    pub(crate) unpins: AtomicU64,
    /// The background threads that may be inside a registrar or a driver.
    working: Readers,
    pub(crate) nesting: Nesting,
    exiting: AtomicBool,
}

static PROCESS: PerProcess<Process> = PerProcess::new();

impl Process {
    pub(crate) fn get() -> io::Result<&'static Self> {
        Ok(PROCESS.get()?)
    }

    pub(crate) fn peek() -> Option<&'static Self> {
        PROCESS.peek()
    }

    /// Every store, open or not.
    pub(crate) fn stores(&self) -> impl Iterator<Item = &'static Store> + use<> {
        // SAFETY: null, or a store that `take_store` leaked.
        let follow = |link: &AtomicPtr<Store>| unsafe { link.load(Acquire).as_ref() };
        iter::successors(follow(&self.newest), move |store| follow(&store.older))
    }

    /// A store that no cache is using.
    pub(crate) fn take_store(&'static self) -> io::Result<&'static Store> {
        if let Some(store) = self.stores().find(|store| !store.taken.swap(true, Acquire)) {
            return Ok(store);
        }
        let store = Store::new(self)?;
        let _ = self.newest.fetch_update(AcqRel, Acquire, |newest| {
            store.older.store(newest, Release);
            Some(address(store))
        });
        Ok(store)
    }

    /// Runs `work` unless the process is exiting, in which case it returns `false`.
    pub(crate) fn unless_exiting(&self, work: impl FnOnce()) -> bool {
        let _working = self.working.enter();
        (!self.exiting.load(SeqCst)).then(work).is_some()
    }
}

/// Handlers run last first, so each new cache adds one, ahead of its registrar's destructors.
/// None can be taken out again, so a program that opens caches for ever stops adding them.
pub(crate) fn add_exit_handler() -> Result<(), NoMemory> {
    static HANDLERS: AtomicU64 = AtomicU64::new(0);
    if HANDLERS.fetch_add(1, Relaxed) < 1024 { at_exit(stop_background_work) } else { Ok(()) }
}

/// Keeps background threads out of libraries whose destructors are about to run. The wait is
/// bounded, because the exiting thread may hold what a registrar is waiting for.
extern "C" fn stop_background_work() {
    if let Some(process) = PROCESS.peek()
        && !process.exiting.swap(true, SeqCst)
    {
        let mut grace = Grace::default();
        for _ in 0..1000 {
            if process.working.poll(&mut grace) {
                break;
            }
            nap(Duration::from_millis(1));
        }
    }
}

/// Before Linux 5.12 a fork may share pinned pages with the child, and the parent's next write
/// then moves it to a copy that is not pinned. There, every fork is an event on everything.
pub(crate) fn guard_parent_of_forks() -> io::Result<()> {
    static GUARDED: AtomicBool = AtomicBool::new(false);
    extern "C" fn anything_may_change() {
        notify(Event::ANYTHING);
    }
    if !GUARDED.load(Relaxed) && kernel_version().is_none_or(|version| version < (5, 12)) {
        // SAFETY: the handler is safe anywhere. Racing callers add it twice, which is harmless.
        match unsafe {
            libc::pthread_atfork(Some(anything_may_change), Some(anything_may_change), None)
        } {
            0 => {}
            errno => return Err(io::Error::from_raw_os_error(errno)),
        }
    }
    GUARDED.store(true, Relaxed);
    Ok(())
}
