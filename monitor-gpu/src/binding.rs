//! Whether the driver that the program has loaded is running, and what is missing if it is not.

use crate::search::Search;
use crate::{Driver, State, refusal};
use monitor_core::Refusal;
use mrcache_process::{generation, is_generation};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(crate) struct Binding<D: 'static> {
    pub(crate) search: &'static Search<D>,
    /// The generation of the process in which the driver was seen running, or 0.
    ran_in: AtomicU64,
}

impl<D: Driver> Binding<D> {
    pub(crate) const fn new(search: &'static Search<D>) -> Self {
        Self { search, ran_in: AtomicU64::new(0) }
    }

    /// The driver, if it has been seen running in this very process.
    #[inline]
    pub(crate) fn known_to_have_run(&self) -> Option<&D> {
        let ran_in = self.ran_in.load(Acquire);
        self.search.found().filter(|_| ran_in != 0 && is_generation(ran_in))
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
        let Ok(loaded) = self.search.loaded() else { return true };
        match loaded.and_then(|driver| self.state(driver)) {
            Some(State::Running) => true,
            // One that never ran has no memory; one that did may have, whatever is wrong now.
            Some(State::Failed(_)) => self.known_to_have_run().is_some(),
            _ => false,
        }
    }

    /// The running driver. Loads nothing.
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
        let driver = self.search.loaded()?.ok_or_else(|| self.search.absence())?;
        let kind = D::KIND;
        Err(match self.state(driver) {
            Some(State::Running) => return Ok(Some(driver)),
            Some(State::Idle) if self.known_to_have_run().is_none() => {
                if D::has_device() {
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
}
