//! Feeding UCX's external events.
//!
//! UCX asks nothing before a hit, so it must hear of a change before the call returns. That puts
//! its handlers on the event path, against that path's rules: they lock, and map memory.

use crate::library::{function, load};
use crate::not_subscribed;
use monitor_core::internal::heap::text;
use monitor_core::internal::{keep_library_loaded, keeping_errno};
use monitor_core::{AddrRange, Cause, Event, InlineSubscriber, Refusal, subscribe_inline};
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;

/// All of user space. UCX adds lengths up and rounds ends, so it must not be given the very top.
const USER_SPACE: AddrRange = AddrRange::saturating(0, 1 << 56);

/// Reports every change that `memhooks` hears to UCX's registration caches, from now on.
///
/// It starts `memhooks`, and loads `libucs.so.0` unless the process has it. Call it before UCX
/// makes a context. UCX's own hooks may stay on; with `UCX_MEM_MMAP_HOOK_MODE=none` it patches
/// nothing. A further call checks the hooks again.
///
/// UCX's handlers then run inside `munmap` and `free`, as they do under its own hooks, and on the
/// thread of any other monitor that is running. They take UCX's locks, so this is outside the
/// promise that no monitor takes part in a lock cycle.
pub fn feed_ucx() -> Result<(), Refusal> {
    static FED: AtomicBool = AtomicBool::new(false);
    // libucm needs libucs without saying so. Loading may patch libc, so the hooks come after it.
    let ucs = load(c"libucs.so.0")?;
    monitor_memhooks::MONITOR.start().map_err(|why| {
        Refusal::new(text(format_args!("UCX can only be fed by `memhooks`: {why}")))
    })?;
    if FED.load(Acquire) {
        return Ok(());
    }
    // SAFETY: the types are those of `ucm/api/ucm.h`.
    let (set_external, vm_munmap) = unsafe {
        let set_external: unsafe extern "C" fn(c_int) = function(ucs, c"ucm_set_external_event")?;
        (set_external, function(ucs, c"ucm_vm_munmap")?)
    };
    keep_library_loaded()?;
    // Threads that race here subscribe twice, which only repeats events.
    let subscription = subscribe_inline(USER_SPACE, Sink { vm_munmap }).map_err(not_subscribed)?;
    std::mem::forget(subscription);
    // SAFETY: no preconditions. UCX now trusts that someone reports unmaps, and someone does.
    unsafe { set_external(UCM_EVENT_VM_UNMAPPED) };
    FED.store(true, Release);
    Ok(())
}

struct Sink {
    vm_munmap: unsafe extern "C" fn(usize, usize),
}

// SAFETY: UCX's handlers are written to run inside an allocator, and `errno` is kept. They do lock,
// which risks a deadlock but no undefined behaviour, and which the caller of `feed_ucx` accepts.
unsafe impl InlineSubscriber for Sink {
    fn on_event(&self, event: Event) {
        // UCX's cache maps memory for itself while it holds the lock that its handler takes. It
        // unmaps none there. The pages that a new mapping replaces are reported as unmapped.
        if event.cause() == Cause::Mapped {
            return;
        }
        if let Some(range) = event.range().intersection(USER_SPACE) {
            // SAFETY: the function takes any range.
            keeping_errno(|| unsafe { (self.vm_munmap)(range.start(), range.len()) });
        }
    }
}
