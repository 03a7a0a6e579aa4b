//! Waiting for events that are on their way.

use crate::reader::Pass;
use crate::sys;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

const SPINS: u32 = 32;
const YIELDS: u32 = 32;
const NAP: Duration = Duration::from_micros(50);

/// Polls `done`, at first eagerly, and gives up after `naps` short sleeps. Counting them, and
/// not the time, keeps a caller that was descheduled from giving up unheard.
fn patiently(naps: u32, mut done: impl FnMut() -> bool) -> bool {
    for attempt in 0..SPINS + YIELDS + naps {
        if done() {
            return true;
        }
        if attempt < SPINS {
            std::hint::spin_loop();
        } else if attempt < SPINS + YIELDS {
            std::thread::yield_now();
        } else {
            sys::nap(NAP);
        }
    }
    false
}

/// Waits until every event that has been read is published.
#[inline]
pub(crate) fn with_reader() -> bool {
    #[cold]
    fn wait(pass: Pass) -> bool {
        patiently(10_000, || pass.is_over())
    }
    Pass::current().is_none_or(wait)
}

/// Waits until every change that has begun has had its event read.
///
/// The kernel counts a change from before its addresses can be reused until its thread resumes,
/// so one moment with a count of zero is proof.
pub(crate) fn with_kernel(fd: RawFd) -> io::Result<bool> {
    let mut pending = Ok(true);
    patiently(1000, || {
        pending = sys::is_change_pending(fd);
        !matches!(pending, Ok(true))
    });
    pending.map(|pending| !pending)
}
