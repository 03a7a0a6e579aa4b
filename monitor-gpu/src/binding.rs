//! Finding the driver that the program has loaded, and saying what is missing if there is none.
//!
//! Nothing here holds a lock of its own, so a fork at any moment leaves it usable.

use crate::{Driver, State, library, loads, refusal};
use monitor_core::Refusal;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::{Library, Published, generation, is_generation, with_stack_room};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(crate) struct Binding<D> {
    driver: Published<D>,
    /// The count of loaded libraries before the last search that found nothing.
    searched_at: AtomicU64,
    /// The generation of the process in which the driver was seen running, or 0.
    ran_in: AtomicU64,
}

impl<D: Driver> Binding<D> {
    pub(crate) const fn new() -> Self {
        Self {
            driver: Published::empty(),
            searched_at: AtomicU64::new(u64::MAX),
            ran_in: AtomicU64::new(0),
        }
    }

    /// The driver, if it has been seen running in this very process.
    #[inline]
    pub(crate) fn known_to_have_run(&self) -> Option<&D> {
        let ran_in = self.ran_in.load(Acquire);
        self.driver.get().filter(|_| ran_in != 0 && is_generation(ran_in))
    }

    /// Whether the driver ran in a process that this one was forked from.
    pub(crate) fn is_inherited(&self) -> bool {
        let ran_in = self.ran_in.load(Acquire);
        ran_in != 0 && !is_generation(ran_in)
    }

    /// Whether a pointer may belong to the driver. Loads nothing.
    #[inline]
    pub(crate) fn is_in_use(&self) -> bool {
        // If we cannot tell, the pointer must not pass for host memory.
        let Ok(loaded) = self.loaded() else { return true };
        match loaded.and_then(|driver| self.state(driver)) {
            Some(State::Running) => true,
            // One that never ran has no memory; one that did may have, whatever is wrong now.
            Some(State::Failed(_)) => self.known_to_have_run().is_some(),
            _ => false,
        }
    }

    /// The running driver. Loads the library, if need be, to say what is missing.
    pub(crate) fn running(&self) -> Result<&D, Refusal> {
        self.running_or_idle()?.ok_or_else(|| {
            refusal!(
                "the {} driver is not initialised in this process, so it owns no memory here",
                D::KIND
            )
        })
    }

    /// As [`Self::running`], or `None` if all that is missing is the program's initialising it.
    pub(crate) fn running_or_idle(&self) -> Result<Option<&D>, Refusal> {
        let driver = self.loaded()?.map_or_else(|| with_stack_room(|| self.load()), Ok)?;
        let kind = D::KIND;
        let has_device = || D::DEVICE_FILES.iter().any(|file| Path::new(file).exists());
        Err(match self.state(driver) {
            Some(State::Running) => return Ok(Some(driver)),
            Some(State::Idle) if self.known_to_have_run().is_none() => {
                if has_device() {
                    return Ok(None);
                }
                let file = D::DEVICE_FILES[0];
                refusal!("no {kind} device: the driver is not initialised, and there is no {file}")
            }
            Some(State::Idle | State::ShutDown) => refusal!("the {kind} driver has shut down"),
            Some(State::NoDevice) => refusal!("no {kind} device: the driver found none"),
            Some(State::Failed(code)) => refusal!("the {kind} driver fails with error {code}"),
            None => {
                refusal!("this process was forked from one that uses {kind}, and cannot use it")
            }
        })
    }

    /// `None` in the child of a process whose driver ran: it may have inherited a held lock.
    fn state(&self, driver: &D) -> Option<State> {
        if self.is_inherited() {
            return None;
        }
        let state = driver.state();
        if state == State::Running && self.ran_in.load(Relaxed) == 0 {
            driver.on_running();
            self.ran_in.store(generation(), Release);
        }
        Some(state)
    }

    #[inline]
    fn loaded(&self) -> Result<Option<&D>, NoMemory> {
        if let Some(driver) = self.driver.get() {
            return Ok(Some(driver));
        }
        let count = loads::count();
        if count == self.searched_at.load(Relaxed) {
            Ok(None)
        } else {
            with_stack_room(|| self.search(count))
        }
    }

    #[cold]
    fn search(&self, count: u64) -> Result<Option<&D>, NoMemory> {
        for library in library::loaded(D::FILE_PREFIX) {
            match self.bind(library?) {
                Ok(driver) => return Ok(Some(driver)),
                Err(refusal) if refusal == NoMemory.into() => return Err(NoMemory),
                Err(_) => {}
            }
        }
        self.searched_at.store(count, Relaxed);
        Ok(None)
    }

    fn load(&self) -> Result<&D, Refusal> {
        if let Some(library) = library::loaded(D::FILE_PREFIX).next() {
            return self.bind(library?);
        }
        self.bind(D::SONAMES.load().map_err(|cause| {
            let advice = "install the driver, or add it to LD_LIBRARY_PATH";
            refusal!("no {} library ({cause}): {advice}", D::KIND)
        })?)
    }

    fn bind(&self, library: Library) -> Result<&D, Refusal> {
        Ok(self.driver.get_or_set(heap::boxed(D::bind(library)?)?))
    }
}
