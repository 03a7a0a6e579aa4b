//! A subscriber as the lists hold it. Old copies of a list may outlive its subscription, so a
//! member can be closed, and its subscriber dropped, while they still point to it.
//!
//! One word says whether the member is closed, and in which process the dispatch thread is running
//! it. That thread enters only an open member, and whoever closes it then waits for that thread to
//! leave. Both change the word atomically, so one of them sees the other.

use mrcache_process::sync::{AtomicU64, UnsafeCell, step};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

const CLOSED: u64 = 1;
/// The member was closed while it ran, and the dispatch thread is to drop the subscriber.
const ORPHANED: u64 = 2;
/// The generation of the process in which it runs, whose lowest bits are always zero.
const RUNNING_IN: u64 = !(CLOSED | ORPHANED);

pub(super) struct Member<S> {
    state: AtomicU64,
    subscriber: UnsafeCell<Option<S>>,
}

// SAFETY: any thread may read the subscriber while the member is open, and one takes it out later.
unsafe impl<S: Send + Sync> Sync for Member<S> {}

impl<S> Member<S> {
    pub(super) fn new(subscriber: S) -> Self {
        Self { state: AtomicU64::new(0), subscriber: UnsafeCell::new(Some(subscriber)) }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.state.load(Relaxed) & CLOSED == 0
    }

    /// Calls the subscriber on the event path, if the member is open.
    ///
    /// # Safety
    /// The caller is one of the readers that are waited for between `close` and `take`.
    #[inline]
    pub(super) unsafe fn run_inline(&self, call: impl FnOnce(&S)) {
        if self.is_open() {
            // SAFETY: the caller's promise.
            self.subscriber.with(|subscriber| unsafe { &*subscriber }.as_ref().map(call));
        }
    }

    /// Calls the subscriber, if the member is open. Returns it if the caller is now to drop it.
    ///
    /// # Safety
    /// No other thread of the process with this `generation` calls this. `call` does not unwind.
    pub(super) unsafe fn run(&self, generation: u64, call: impl FnOnce(&S)) -> Option<S> {
        let enter =
            |state| step!("member's look", state & CLOSED == 0, else true).then_some(generation);
        self.state.fetch_update(Acquire, Relaxed, enter).ok()?;
        // SAFETY: nobody takes the subscriber out while the word says that it runs.
        self.subscriber.with(|subscriber| unsafe { &*subscriber }.as_ref().map(call));
        let is_ours = self.state.fetch_and(!RUNNING_IN, AcqRel) & ORPHANED != 0;
        // SAFETY: whoever closed it saw it running, and so has left the subscriber alone.
        is_ours.then(|| self.subscriber.with_mut(|subscriber| unsafe { (*subscriber).take() }))?
    }

    /// From now on no call begins, except by a reader that is on the event path already.
    pub(super) fn close(&self) {
        self.state.fetch_or(CLOSED, AcqRel);
    }

    pub(super) fn is_running_in(&self, generation: u64) -> bool {
        self.state.load(Acquire) & RUNNING_IN == generation
    }

    /// Takes the subscriber out. One that is running is left for the dispatch thread to drop, and
    /// one that a fork caught running is never dropped.
    ///
    /// # Safety
    /// The member is closed, the callers of `run_inline` have left since, and this is called once.
    pub(super) unsafe fn take(&self) -> Option<S> {
        let running_in = self.state.fetch_or(ORPHANED, AcqRel) & RUNNING_IN;
        let is_ours = step!("closer's look", running_in == 0, else true);
        // SAFETY: it is not running, and cannot start.
        is_ours.then(|| self.subscriber.with_mut(|subscriber| unsafe { (*subscriber).take() }))?
    }
}
