//! The one gate that keeps the library out of other people's code during a `fork` or an `exit`.
//!
//! A child inherits every lock as it is. A program does not expect that to include a lock which a
//! thread of ours had taken in its registrar or its subscriber, or which we had taken in libc.
//! So such a call is made with a [`Pass`](super::pass::Pass), and a fork shuts the gate and waits for the passes.
//!
//! Each side announces itself and then looks for the other, so one of them sees the other. All waits
//! are bounded, because the forking thread may hold what a call is waiting for. A request never
//! waits here, because its caller may hold a lock that one of the program's fork handlers takes.

use crate::os::caller::this_thread;
use crate::sync::wait_at_most;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

/// How long a fork or an exit waits for the calls that are under way.
const WAIT_FOR_CALLS: Duration = Duration::from_secs(2);
/// Added to a holder on which a fork has given up. No later one waits for the same call.
pub(super) const STUCK: usize = 1;

/// All zeroes is an open gate, with which each forked child starts.
pub(super) struct Gate {
    /// How many of our handlers have run before a fork, and have yet to run after it.
    pub(super) forks: AtomicUsize,
    /// The thread whose fork has last shut the gate, or 0.
    forker: AtomicUsize,
    /// Whether `without_forks` has given up on that fork.
    pub(super) is_fork_stuck: AtomicBool,
    pub(super) is_exiting: AtomicBool,
    /// Each is 0, or a thread that has a pass. A thread that finds none free is not waited for.
    pub(super) holders: [AtomicUsize; 256],
}

impl Gate {
    /// Shuts the gate for a fork. Returns whether this is the first handler of that fork.
    pub(super) fn begin_fork(&self) -> bool {
        self.forks.fetch_add(1, SeqCst);
        let is_first = self.forker.swap(this_thread(), SeqCst) != this_thread();
        if is_first {
            self.wait_for_passes();
        }
        is_first
    }

    pub(super) fn end_fork(&self) {
        self.forker.store(0, SeqCst);
        self.is_fork_stuck.store(false, Relaxed);
        _ = self.forks.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
    }

    pub(super) fn begin_exit(&self) {
        if !self.is_exiting.swap(true, SeqCst) {
            self.wait_for_passes();
        }
    }

    /// A callback may itself fork or exit, so the caller's own passes do not count.
    fn wait_for_passes(&self) {
        let is_awaited = |holder| holder != 0 && holder != this_thread() && holder & STUCK == 0;
        let have_left = || !self.holders.iter().any(|place| is_awaited(place.load(SeqCst)));
        if !wait_at_most(WAIT_FOR_CALLS, have_left) {
            for place in &self.holders {
                _ = place.fetch_update(SeqCst, SeqCst, |it| is_awaited(it).then_some(it | STUCK));
            }
        }
    }

    /// Whether a fork that is under way would have to wait for the caller.
    pub(super) fn is_waiting_for_caller(&self) -> bool {
        self.holders.iter().chain([&self.forker]).any(|it| it.load(SeqCst) == this_thread())
    }

    /// Forgets the threads that a fork has left behind.
    pub(super) fn reset(&self) {
        self.holders.iter().chain([&self.forks, &self.forker]).for_each(|it| it.store(0, Relaxed));
        [&self.is_fork_stuck, &self.is_exiting].iter().for_each(|it| it.store(false, Relaxed));
    }
}
