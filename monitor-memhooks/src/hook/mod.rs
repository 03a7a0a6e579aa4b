//! What runs in place of a hooked system call. All of it is on the event path: it only records.
//!
//! No frame that is live during the system call has a destructor, so a signal handler may
//! unwind or jump out of it. The call has then not returned, and gets no notice after it.

mod changes;
pub(crate) mod known;
pub(crate) mod news;
mod pending;
pub(crate) mod tripwire;

pub(crate) use changes::learn_about_the_kernel;

use crate::arch;
use crate::arch::link::{Link, Request};
use pending::Pending;

/// The link that leads a site to this copy's hook, and from there to the `next` copy's. The
/// program goes on at the address `resume`. A site that `is_foreign` lies in code other than libc's.
pub(crate) fn link(resume: usize, next: Option<&'static Link>, is_foreign: bool) -> Link {
    let entry = is_foreign.then(arch::careful_entry).flatten().unwrap_or(intercept);
    Link::new(arch::stub as *const () as usize, entry, intercept, resume, next)
}

/// # Safety
///
/// The request is one that the program was about to make.
unsafe extern "C-unwind" fn intercept(request: &Request, link: &Link) -> isize {
    // SAFETY: the caller's promise.
    changes::observe(unsafe { Pending::new(request, link) })
}
