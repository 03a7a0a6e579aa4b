//! What runs in place of a hooked system call. It is on the event path, and only records, except
//! where `loading` says otherwise.
//!
//! No frame that is live during the system call has a destructor, so a signal handler may
//! unwind or jump out of it. The call has then not returned, and gets no notice after it.

mod changes;
mod forks;
pub(crate) mod known;
pub(crate) mod loading;
pub(crate) mod patches;
mod pending;
pub(crate) mod tripwire;
pub(crate) mod unread;
pub(crate) mod verdict;

pub(crate) use changes::learn_about_the_kernel;

use crate::arch::link::{Link, Request};
use pending::Pending;

/// # Safety
///
/// The request is one that the program was about to make.
pub(crate) unsafe extern "C-unwind" fn intercept(request: &Request, link: &Link) -> isize {
    // SAFETY: the caller's promise.
    changes::observe(unsafe { Pending::new(request, link) })
}
