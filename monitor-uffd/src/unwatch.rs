//! Ends a watch just before a `munmap` that the hooks report, which saves that call two thread
//! switches. On the event path: it does not allocate, lock, wait, log or change `errno`.
//!
//! Unlike a late unregistering, this cannot hit the address's next owner: the pages are still the
//! caller's. Should the call fail, the hooks have retired the entries, and a miss watches anew.

use crate::descriptor::Descriptor;
use crate::sys;
use monitor_core::AddrRange;
use mrcache_process::keeping_errno;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Unregistering visits every page, so beyond this the event is cheaper.
const LONGEST: usize = 4 << 20;
const REGION_SHIFT: u32 = 21;

/// A bit for each region of addresses, many to one, in which a watch has begun. It only spares
/// most unwatched memory the system calls below: a wrong bit costs time, and nothing else.
static WATCHED: [AtomicU64; 512] = [const { AtomicU64::new(0) }; 512];

fn bit(addr: usize) -> (&'static AtomicU64, u64) {
    let region = addr >> REGION_SHIFT;
    (&WATCHED[region / 64 % WATCHED.len()], 1 << (region % 64))
}

fn is_marked(addr: usize) -> bool {
    let (word, bit) = bit(addr);
    word.load(Relaxed) & bit != 0
}

/// Notes where an unmapping of watched memory is likely to start.
pub(crate) fn expect_at(addr: usize) {
    if !is_marked(addr) {
        let (word, bit) = bit(addr);
        word.fetch_or(bit, Relaxed);
    }
}

pub(crate) fn before_munmap(userfaultfd: &Descriptor, range: AddrRange) {
    if range.len() > LONGEST || !is_marked(range.start()) {
        return;
    }
    keeping_errno(|| {
        // Older kernels let us unregister another userfaultfd's mapping, but never register it.
        if userfaultfd.is_ours() && sys::register(userfaultfd.raw(), range).is_ok() {
            let _ = sys::unregister(userfaultfd.raw(), range);
        }
    });
}
