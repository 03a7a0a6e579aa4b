//! The one gate that keeps the library out of other people's code during a `fork` or an `exit`.
//!
//! A child inherits every lock as it is. A program does not expect that to include a lock which a
//! thread of ours had taken in its registrar or its subscriber, or which we had taken in libc.
//! So such a call is made with a [`Pass`], and a fork shuts the gate and waits for the passes.
//!
//! Each side announces itself and then looks for the other, so one of them sees the other. All waits
//! are bounded, because the forking thread may hold what a call is waiting for. A request never
//! waits here, because its caller may hold a lock that one of the program's fork handlers takes.

use super::generation::{arm_fork_detection, gate};
use crate::host::caller::this_thread;
use crate::os::heap::NoMemory;
use crate::sync::wait_at_most;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

pub use super::handlers::{ForkStage, on_fork, renew_exit_handler, renew_handlers};

/// How long a fork or an exit waits for the calls that are under way.
const WAIT_FOR_CALLS: Duration = Duration::from_secs(2);
/// How long [`without_forks`] waits for a fork to end.
const WAIT_FOR_FORK: Duration = Duration::from_secs(1);
/// Added to a holder on which a fork has given up. No later one waits for the same call.
const STUCK: usize = 1;

/// All zeroes is an open gate, with which each forked child starts.
pub(super) struct Gate {
    /// How many of our handlers have run before a fork, and have yet to run after it.
    forks: AtomicUsize,
    /// The thread whose fork has last shut the gate, or 0.
    forker: AtomicUsize,
    /// Whether [`without_forks`] has given up on that fork.
    is_fork_stuck: AtomicBool,
    is_exiting: AtomicBool,
    /// Each is 0, or a thread that has a pass. A thread that finds none free is not waited for.
    holders: [AtomicUsize; 256],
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
    fn is_waiting_for_caller(&self) -> bool {
        self.holders.iter().chain([&self.forker]).any(|it| it.load(SeqCst) == this_thread())
    }

    /// Forgets the threads that a fork has left behind.
    pub(super) fn reset(&self) {
        self.holders.iter().chain([&self.forks, &self.forker]).for_each(|it| it.store(0, Relaxed));
        [&self.is_fork_stuck, &self.is_exiting].iter().for_each(|it| it.store(false, Relaxed));
    }
}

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

fn is_forking() -> bool {
    gate().forks.load(SeqCst) != 0
}

/// Whether the exit handler of [`renew_handlers`] has run.
pub fn is_exiting() -> bool {
    gate().is_exiting.load(SeqCst)
}

/// Runs `body`, which takes a lock of libc's, while no other thread forks.
///
/// It waits up to a second for a fork that is under way, so it is for opening and not for a request.
pub fn without_forks<T, E: From<NoMemory>>(body: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    // Where only the advice is refused, libc's forks are noticed all the same.
    if arm_fork_detection().is_err_and(|error| error.raw_os_error() == Some(libc::ENOMEM)) {
        return Err(NoMemory.into());
    }
    let (gate, start) = (gate(), Instant::now());
    let is_futile = || gate.is_waiting_for_caller() || gate.is_fork_stuck.load(Relaxed);
    let _pass = Pass::after_forks(WAIT_FOR_FORK, is_futile);
    gate.is_fork_stuck.fetch_or(start.elapsed() >= WAIT_FOR_FORK && is_forking(), Relaxed);
    body()
}
