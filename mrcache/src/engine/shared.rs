//! What the caches of one process share, and the gate that keeps their background threads out of
//! registrars and drivers during a fork and after an exit has begun.

use crate::base::time::{now, wait_until};
use mrcache_process::{Grace, Readers};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

/// How long a fork or an exit waits for the calls that are under way. The wait is bounded,
/// because the thread that waits may hold what a registrar is waiting for.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Shared {
    charged_bytes: AtomicUsize,
    unpins: AtomicU64,
    /// The background threads that are past the gate.
    working: Readers,
    forks: AtomicUsize,
    is_exiting: AtomicBool,
}

impl Shared {
    /// The sum that the default of `max_bytes` bounds.
    pub(super) fn charged_bytes(&self) -> &AtomicUsize {
        &self.charged_bytes
    }

    /// A number that moves whenever something has been deregistered.
    #[inline]
    pub(super) fn unpins(&self) -> u64 {
        self.unpins.load(SeqCst)
    }

    #[inline]
    pub(super) fn count_unpin(&self) {
        self.unpins.fetch_add(1, SeqCst);
    }

    /// Runs `work` for a background thread, unless the gate is shut.
    pub(super) fn pass_gate<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let _working = self.begin_work();
        self.is_gate_open().then(work)
    }

    /// Has a fork or an exit wait for the caller, until the result is dropped.
    pub(super) fn begin_work(&self) -> impl Drop {
        self.working.enter()
    }

    pub(super) fn is_gate_open(&self) -> bool {
        !self.is_exiting() && self.forks.load(SeqCst) == 0
    }

    pub(super) fn is_exiting(&self) -> bool {
        self.is_exiting.load(SeqCst)
    }

    /// Shuts the gate for good. Returns whether that is news.
    pub(super) fn begin_exit(&self) -> bool {
        !self.is_exiting.swap(true, SeqCst)
    }

    pub(super) fn begin_fork(&self) {
        self.forks.fetch_add(1, SeqCst);
    }

    pub(super) fn end_fork(&self) {
        // The count is zero if the process had no cache when the fork began.
        _ = self.forks.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
    }

    /// Waits for the background threads that passed the gate before it was shut.
    pub(super) fn wait_for_workers(&self) {
        let mut grace = Grace::default();
        wait_until(now() + PATIENCE, || self.working.poll(&mut grace));
    }
}
