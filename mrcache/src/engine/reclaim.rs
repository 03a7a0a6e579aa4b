//! Deregistering: retired entries that nobody holds, and uncached ones at their last release.

use crate::engine::backend::{Backend, Lease};
use crate::engine::ledger::Ledger;
use crate::engine::store::Store;
use crate::index::Candidate;
use crate::index::entry::{Duty, Entry};
use crate::index::hold::Hold;
use crate::{Error, ErrorKind};
use monitor_core::AddrRange;
use monitor_core::internal::{event_readers, let_reader_finish};

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Release, SeqCst};

/// How many entries share one heavy barrier.
pub(crate) const BATCH: usize = 64;

/// Lets go of a hold, and does what that leaves to do.
#[inline]
pub(crate) fn release(hold: Hold) {
    #[cold]
    #[inline(never)]
    fn finish(rest: Hold) {
        if let Some((entry, duty)) = rest.release() {
            let _ = discharge(entry, duty); // Failures are counted and logged.
        }
    }
    if let Some(rest) = hold.release_quickly() {
        finish(rest);
    }
}

pub(crate) fn discharge(entry: &'static Entry, duty: Duty) -> Result<(), Error> {
    let Some(store) = entry.store() else {
        return Err(Error::new(
            ErrorKind::Forked,
            "the registration belongs to the parent of this forked process",
        ));
    };
    match duty {
        Duty::Enqueue => store.hand_over(entry),
        Duty::Deregister => {
            let backend = store.lock().backend.as_ref().map(Lease::backend);
            // SAFETY: the lease lasts until the store's last entry is freed.
            let result =
                backend.map_or(Ok(()), |backend| deregister(unsafe { backend.as_ref() }, entry));
            store.free([entry].into_iter(), result.is_err().into());
            result
        }
    }
}

/// The caller has claimed the entry, or has released the last hold of an uncached one.
#[inline]
fn deregister(backend: &dyn Backend, entry: &Entry) -> Result<(), Error> {
    // SAFETY: such an entry has a key, and nobody else can reach it.
    unsafe { backend.deregister(entry) }.map_err(|failure| {
        let error = failure
            .into_error(ErrorKind::RegistrarFailed, "cannot be deregistered")
            .on(entry.range());
        tracing::warn!(%error, "a deregistration failed");
        error
    })
}

impl Store {
    /// Sees to it that an entry which the caller has made queued is reclaimed.
    pub(crate) fn hand_over(&'static self, entry: &'static Entry) -> Result<(), Error> {
        self.index.enqueue(entry);
        // Closing clears the flag and then reclaims, so one of us finds the entry.
        if self.has_background.load(SeqCst) {
            self.bell.ring();
            return Ok(());
        }
        self.reclaim()
    }

    /// Deregisters the retired entries that nobody holds. It goes on after a failure, and
    /// returns the first.
    pub(crate) fn reclaim(&'static self) -> Result<(), Error> {
        let _pass = self.passes.enter();
        let mut ledger = self.lock();
        ledger.collect(self);
        let batches = ledger.doomed.len().div_ceil(BATCH);
        drop(ledger);
        if batches == 0 {
            return Ok(());
        }
        let pass = || (0..batches).map(|_| self.reclaim_batch()).fold(Ok(()), Result::and);
        self.process.nesting.inside(pass)
    }

    fn reclaim_batch(&'static self) -> Result<(), Error> {
        let mut ledger = self.lock();
        let Some(first) = ledger.doomed.pop_front() else { return Ok(()) };
        let mut batch = [Candidate { entry: first, claim: None }; BATCH];
        let mut is_news = [false; BATCH];
        let (mut len, mut next) = (0, Some(first));
        while let Some(entry) = next {
            (batch[len].entry, is_news[len]) = (entry, ledger.stop_keeping(self, entry));
            len += 1;
            next = if len < BATCH { ledger.doomed.pop_front() } else { None };
        }
        let batch = &mut batch[..len];
        let Some(backend) = ledger.backend.as_ref().map(Lease::backend) else { return Ok(()) };
        drop(ledger);
        // SAFETY: the lease lasts until the store's last entry is freed, and each use below is
        // for an entry that no other thread can free.
        let backend = || unsafe { backend.as_ref() };

        for (candidate, _) in batch.iter().zip(is_news).filter(|(_, is_news)| *is_news) {
            // SAFETY: it was live, and until we park it no other reclaimer can have it.
            unsafe { backend().retired(candidate.entry) };
        }
        self.index.claim(batch);
        let claimed = batch
            .iter()
            .filter(|candidate| candidate.claim.is_some())
            .map(|candidate| candidate.entry);
        let (mut result, mut failures) = (Ok(()), 0);
        for entry in claimed.clone() {
            if let Err(error) = deregister(backend(), entry) {
                (result, failures) = (result.and(Err(error)), failures + 1);
            }
        }
        self.free(claimed, failures);
        result
    }

    /// Takes back entries that have been deregistered.
    fn free(&self, entries: impl Iterator<Item = &'static Entry>, failures: u64) {
        let mut ledger = self.lock();
        ledger.counters.failed_deregistrations += failures;
        if entries.map(|entry| ledger.free_entry(entry)).count() > 0 {
            self.process.unpins.fetch_add(1, SeqCst);
            self.vacate_if_done(ledger);
        }
    }

    /// Waits for the deregistrations that other threads have begun.
    pub(crate) fn wait_for_passes(&self) {
        if !self.process.nesting.is_inside() {
            self.passes.wait();
        }
    }

    /// As [`reclaim`](Self::reclaim), and leaves nothing half done on other threads.
    pub(crate) fn reclaim_and_wait(&'static self) -> Result<(), Error> {
        let_reader_finish();
        event_readers().wait(); // An event may have retired an entry and not yet queued it.
        let result = self.reclaim();
        self.wait_for_passes();
        result
    }

    /// As [`reclaim_and_wait`](Self::reclaim_and_wait), for a caller that does not keep the cache
    /// open. Once it is closing, only its own thread and its handles may call the registrar.
    pub(crate) fn reclaim_if_open(&'static self) -> Result<(), Error> {
        let_reader_finish();
        event_readers().wait();
        let pass = self.passes.enter(); // From here on, closing waits for us.
        let is_closing = self.lock().closing;
        let result = if is_closing { Ok(()) } else { self.reclaim() };
        drop(pass);
        self.wait_for_passes();
        result
    }

    /// Retires every entry, and deregisters those that nobody holds.
    pub(crate) fn flush(&'static self) -> Result<(), Error> {
        let reading = event_readers().enter();
        self.index.invalidate(AddrRange::ALL);
        drop(reading);
        self.reclaim_and_wait()
    }

    /// Ends a cache's use of the store. Its background thread has been stopped.
    pub(crate) fn close(&'static self) {
        self.has_background.store(false, SeqCst);
        self.lock().closing = true;
        let _ = self.flush(); // Failures are logged.
        let mut ledger = self.lock();
        ledger.closed = true;
        self.vacate_if_done(ledger);
    }

    /// Once the cache and its last entry have gone, drops the registrar and frees the store.
    fn vacate_if_done(&self, mut ledger: MutexGuard<'_, Ledger>) {
        if ledger.closed && ledger.counters.registrations == 0 {
            let backend = ledger.backend.take();
            drop(ledger);
            self.taken.store(false, Release);
            drop(backend);
        }
    }
}
