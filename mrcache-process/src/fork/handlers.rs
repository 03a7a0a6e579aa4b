//! Having libc's `fork` call us.

use crate::os::heap::NoMemory;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

type Handler = unsafe extern "C" fn();

/// Functions for `pthread_atfork`. Threads that race to add them may each do so, because a lock
/// here could be inherited held. So they must bear being called twice around one fork.
pub struct ForkHandlers {
    before: Handler,
    in_parent: Handler,
    in_child: Option<Handler>,
    are_added: AtomicBool,
}

impl ForkHandlers {
    /// Names the functions, and adds none yet.
    pub const fn new(
        before: extern "C" fn(),
        in_parent: extern "C" fn(),
        in_child: Option<extern "C" fn()>,
    ) -> Self {
        let in_child = match in_child {
            Some(handler) => Some(handler as Handler),
            None => None,
        };
        Self { before, in_parent, in_child, are_added: AtomicBool::new(false) }
    }

    /// Adds them, unless that has been done.
    pub fn add(&self) -> Result<(), NoMemory> {
        if !self.are_added.load(SeqCst) {
            // SAFETY: they are safe functions, and glibc forgets them if their library is unloaded.
            if unsafe {
                libc::pthread_atfork(Some(self.before), Some(self.in_parent), self.in_child)
            } != 0
            {
                return Err(NoMemory);
            }
            self.are_added.store(true, SeqCst);
        }
        Ok(())
    }
}
