//! The call with which an allocator gets its memory back from every cache.

use crate::engine::reclaim_everywhere;
use crate::terms::Error;
use monitor_core::{AddrRange, DeviceMonitor, manual};
use mrcache_watch::device_monitors;

/// Gives `range`, which is being freed or has just been, back to its driver: every cache in the
/// process retires its entries there, and deregisters those that no handle holds before this
/// returns. A registration keeps freed GPU memory in use, so an allocator that frees in order to
/// allocate again calls this from its free hook.
///
/// An empty range is for an out-of-memory hook, which does not know what was freed. The GPU
/// drivers are then asked about each cached allocation.
///
/// Each cache's background thread does the work, so the caller may hold any lock. If a registrar
/// is stuck for a second, the result is [`StillHeld`](crate::ErrorKind::StillHeld). A cache with
/// `background=off` has its registrar called on this thread. Inside a subscriber, `deregister` or
/// `retired` it does not wait for other threads.
///
/// It is not for a signal handler or for the inside of `malloc`; there, use [`manual::report`].
/// It goes on after a failure, and returns the first.
pub fn reclaim_freed(range: AddrRange) -> Result<(), Error> {
    if range.is_empty() {
        device_monitors().for_each(DeviceMonitor::sweep);
    } else {
        manual::report(range);
    }
    reclaim_everywhere()
}
