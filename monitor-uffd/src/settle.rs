//! Waiting for events that are on their way.

use crate::reader::Batch;
use crate::sys;
use mrcache_process::wait_counted;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// With the kernel's slack a nap lasts about 0.1 ms. Waits are counted in naps and not timed, so
/// that a caller which was descheduled does not give up unheard.
const NAP: Duration = Duration::from_micros(50);
const YIELDS: u64 = 8;
const NAPS_FOR_READER: u64 = 10_000;
const NAPS_FOR_KERNEL: u64 = 1000;
const NAPS_FOR_WAITERS: u64 = 20;
/// How long after a fruitless wait for the kernel nobody waits again.
const IMPATIENCE: Duration = Duration::from_secs(1);

fn spin(done: &mut impl FnMut() -> bool) -> bool {
    (0..32).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

/// Waits until every event that has been read is published.
#[inline]
pub(crate) fn with_reader() -> bool {
    #[cold]
    fn wait(batch: Batch) -> bool {
        let mut done = || batch.is_over();
        spin(&mut done) || wait_counted(YIELDS, NAPS_FOR_READER, NAP, done)
    }
    Batch::current().is_none_or(wait)
}

/// Waiting for a moment at which no change is pending.
///
/// The kernel counts a change from before its addresses can be reused until its thread runs
/// again, so a count of zero proves that every earlier event has been read. Busy threads that
/// outnumber the cores can keep the count up for ever. Those that unmap need new watches, which
/// we hold back. Those that discard cannot be held, and then uncached service beats waiting.
pub(crate) struct Quiescence {
    waiters: AtomicUsize,
    made_at: Instant,
    /// In milliseconds since `made_at`.
    impatient_until: AtomicU64,
}

impl Quiescence {
    pub(crate) fn new() -> Self {
        Self { waiters: 0.into(), made_at: Instant::now(), impatient_until: 0.into() }
    }

    /// Whether such a moment came.
    pub(crate) fn wait(&self, fd: RawFd) -> io::Result<bool> {
        let mut pending = Ok(true);
        let mut done = || {
            pending = sys::is_change_pending(fd);
            !matches!(pending, Ok(true))
        };
        let millis = |later: Duration| (self.made_at.elapsed() + later).as_millis() as u64;
        if !spin(&mut done) && millis(Duration::ZERO) >= self.impatient_until.load(Relaxed) {
            self.waiters.fetch_add(1, Relaxed);
            if !wait_counted(YIELDS, NAPS_FOR_KERNEL, NAP, done) {
                self.impatient_until.store(millis(IMPATIENCE), Relaxed);
            }
            self.waiters.fetch_sub(1, Relaxed);
        }
        pending.map(|pending| !pending)
    }

    /// Holds a new watch back, briefly, while someone waits.
    pub(crate) fn give_way(&self) {
        wait_counted(YIELDS, NAPS_FOR_WAITERS, NAP, || self.waiters.load(Relaxed) == 0);
    }
}
