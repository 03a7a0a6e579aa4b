//! Passing the gate, and asking whether it is open.

use super::gate::STUCK;
use super::page::gate;
use crate::os::caller::this_thread;
use crate::sync::wait_at_most;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// While it lives, a fork or an exit on another thread waits. It must stay on its thread.
#[must_use]
pub struct Pass(Option<&'static AtomicUsize>);

impl Pass {
    fn take() -> Self {
        let take =
            |it: &&AtomicUsize| it.compare_exchange(0, this_thread(), SeqCst, SeqCst).is_ok();
        Self(gate().holders.iter().find(take))
    }

    /// A pass, unless a fork is under way. It never waits.
    pub fn unless_forking() -> Option<Self> {
        Some(Self::take()).filter(|_| !is_forking())
    }

    /// A pass, unless the process is exiting. It never waits.
    pub fn unless_exiting() -> Option<Self> {
        Some(Self::take()).filter(|_| !is_exiting())
    }

    /// A pass, unless a fork is under way or the process is exiting. It never waits.
    pub fn if_open() -> Option<Self> {
        Some(Self::take()).filter(|_| is_open())
    }

    /// A pass, once no fork is under way, or the call `is_urgent`, or `most` has gone by.
    pub fn after_forks(most: Duration, is_urgent: impl Fn() -> bool) -> Self {
        let mut pass = Self::unless_forking();
        wait_at_most(most, || {
            if pass.is_none() && !is_forking() {
                pass = Self::unless_forking();
            }
            pass.is_some() || is_urgent()
        });
        pass.unwrap_or_else(Self::take)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        // In a child that this thread has forked meanwhile, the place is free or another's.
        let leave = |holder| (holder & !STUCK == this_thread()).then_some(0);
        self.0.inspect(|place| _ = place.fetch_update(SeqCst, SeqCst, leave));
    }
}

/// Whether no fork is under way, and the process is not exiting.
pub fn is_open() -> bool {
    !is_forking() && !is_exiting()
}

pub(super) fn is_forking() -> bool {
    gate().forks.load(SeqCst) != 0
}

/// Whether the gate's exit handler has run.
pub fn is_exiting() -> bool {
    gate().is_exiting.load(SeqCst)
}
