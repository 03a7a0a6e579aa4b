//! Hearing every kind of fork, on the kernels where one can move the parent off its pinned pages.
//! On the event path: it only records.
//!
//! libc's `fork` has handlers, but `_Fork`, `clone` and the system call run none. A call whose
//! child shares the memory, or starts on another stack, cannot return through the hook's frames. The
//! hook leaves such a call to its site, and so can give only the notice before it.

use super::pending::Pending;
use crate::arch::call::{FORKS, IS_HOOKED};
use crate::sys::kernel;
use monitor_core::{Event, notify};
use std::sync::atomic::Ordering::SeqCst;

/// Has the search for sites, and the stubs, take in forks if the kernel calls for that.
pub(super) fn hear_if_needed() {
    if mrcache_process::fork_moves_pinned_pages() {
        FORKS.iter().for_each(|number| IS_HOOKED[*number].store(true, SeqCst));
    }
}

#[cold]
pub(super) fn observe(call: Pending<'_>) -> isize {
    let &[first, second, ..] = call.request().args();
    let (flags, has_own_stack) = match call.request().number() as u32 as libc::c_long {
        libc::SYS_clone => (first, second != 0),
        libc::SYS_clone3 => {
            // `struct clone_args` starts with the flags, and has the stack in its sixth word.
            let mut words = [0; 6];
            let is_read = kernel::read_words(first, &mut words);
            (words[0], words[5] != 0 || !is_read)
        }
        _ => (0, false),
    };
    let shares_memory = flags & libc::CLONE_VM as usize != 0;
    if !shares_memory {
        notify(Event::ANYTHING);
    }
    if shares_memory || has_own_stack {
        return call.leave_to_site();
    }
    let child = call.proceed();
    if child > 0 {
        notify(Event::ANYTHING);
    }
    child
}
