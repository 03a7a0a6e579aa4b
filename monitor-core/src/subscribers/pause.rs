//! Keeping the dispatch thread out of subscribers while the program forks.
//!
//! A program with one thread of its own takes a lock in its subscriber only because our thread runs
//! it, and does not expect its children to inherit that lock held. So each side announces itself
//! and then looks for the other. Both waits are bounded, because the forking thread may hold what
//! a subscriber is waiting for.

use mrcache_process::wait_at_most;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// How long a fork waits for a subscriber to return.
const FORKS_PATIENCE: Duration = Duration::from_secs(1);
/// How long the dispatch thread waits for a fork to end.
const DISPATCHERS_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Pause {
    /// The forks that are under way.
    forks: AtomicUsize,
    /// The threads that wait for delivery. One may be in a fork handler, so they lift the pause.
    waiters: AtomicUsize,
    /// It rises as each call of a subscriber begins and ends, so it is odd during one.
    calls: AtomicU64,
    /// The call on which a fork has last given up. No later fork waits for the same one.
    stuck: AtomicU64,
}

impl Pause {
    /// Runs `call` once no fork is under way. It is for the dispatch thread, and must not unwind.
    pub(super) fn between_forks(&self, call: impl FnOnce()) {
        let may_run = || self.forks.load(SeqCst) == 0 || self.waiters.load(SeqCst) != 0;
        self.calls.fetch_add(1, SeqCst);
        let mut is_patient = true;
        while is_patient && !may_run() {
            self.calls.fetch_add(1, SeqCst);
            is_patient = wait_at_most(DISPATCHERS_PATIENCE, may_run);
            self.calls.fetch_add(1, SeqCst);
        }
        call();
        self.calls.fetch_add(1, SeqCst);
    }

    /// Lets subscribers run during `wait`, fork or no fork.
    pub(super) fn lifted(&self, wait: impl FnOnce()) {
        self.waiters.fetch_add(1, SeqCst);
        wait();
        self.waiters.fetch_sub(1, SeqCst);
    }

    /// Announces a fork, and waits for the subscriber that is running, if there is one.
    pub(super) fn begin(&self) {
        self.forks.fetch_add(1, SeqCst);
        let call = self.calls.load(SeqCst);
        if call % 2 == 1
            && call != self.stuck.load(SeqCst)
            && !wait_at_most(FORKS_PATIENCE, || self.calls.load(SeqCst) != call)
        {
            self.stuck.store(call, SeqCst);
        }
    }

    /// Ends a fork in the parent. The count is zero if the fork began before the dispatcher was made.
    pub(super) fn end(&self) {
        _ = self.forks.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
    }
}
