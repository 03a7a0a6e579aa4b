//! The one page that the kernel zeroes in a forked child. It holds the process's generation, the
//! counts of event-path readers, and the gate.

use super::gate::Gate;
use crate::lockfree::readers::Readers;
use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// Hits read the generation and events write the counts, so they get separate cache lines.
#[repr(align(128))]
pub(super) struct OwnLine<T>(pub(super) T);

/// It is aligned to the architecture's largest page, so that nothing else is wiped with it. It starts
/// as zeroes, which puts it in anonymous memory, the only kind that the kernel wipes.
#[cfg_attr(target_arch = "x86_64", repr(align(4096)))]
#[cfg_attr(not(target_arch = "x86_64"), repr(align(65536)))]
pub(super) struct WipedPage {
    /// The generation, and in its low bits the counts of what is holding hits.
    pub(super) generation: OwnLine<AtomicU64>,
    readers: OwnLine<Readers>,
    /// The process that took the generation.
    pub(super) pid: AtomicU32,
    gate: Gate,
}

// SAFETY: every field is an atomic integer.
pub(super) static PAGE: WipedPage = unsafe { std::mem::zeroed() };

/// The threads that are inside `notify`.
#[inline]
pub fn event_readers() -> &'static Readers {
    &PAGE.readers.0
}

pub(super) fn gate() -> &'static Gate {
    &PAGE.gate
}

/// Asks the kernel to zero the page in every child.
pub(super) fn wipe_on_fork() -> io::Result<()> {
    let page = (&raw const PAGE).cast_mut().cast();
    // SAFETY: `PAGE` fills whole pages, and is valid when zeroed.
    if unsafe { libc::madvise(page, size_of::<WipedPage>(), libc::MADV_WIPEONFORK) } != 0 {
        let error = io::Error::last_os_error();
        // Before Linux 4.14 the advice does not exist, and the handler has to do.
        if error.raw_os_error() != Some(libc::EINVAL) {
            return Err(error);
        }
    }
    Ok(())
}

/// Does in a forked child what the kernel does where it can.
pub(super) fn wipe() {
    // An earlier handler may have used the library, and so have begun the child's own state.
    if PAGE.pid.load(Relaxed) != std::process::id() {
        PAGE.generation.0.store(0, Relaxed);
        PAGE.readers.0.reset();
        PAGE.gate.reset();
    }
}
