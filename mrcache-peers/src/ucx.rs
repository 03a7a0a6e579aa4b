//! Feeding UCX's external events.
//!
//! UCX asks nothing before a hit, so it must hear of a change before the call returns. That puts
//! its handlers on the event path, against that path's rules: they lock, and map memory.

use crate::fed::{Fed, not_subscribed};
use crate::library::{function, load};
use monitor_core::{AddrRange, Cause, Event, InlineSubscriber, Refusal, subscribe_inline};
use monitor_core::{Role, Unheard};
use mrcache_process::{Library, heap, keep_library_loaded, keeping_errno, with_stack_room};
use mrcache_report::{self as report, State, Status};
use std::ffi::c_int;
use std::fmt;

const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;

/// All of user space. UCX adds lengths up and rounds ends, so it must not be given the very top.
const USER_SPACE: AddrRange = AddrRange::saturating(0, 1 << 56);

/// Reports every change that `memhooks` hears to UCX's registration caches, from now on.
///
/// It starts `memhooks`, and loads `libucs.so.0` unless the process has it. Call it before UCX
/// makes a context. UCX's own hooks may stay on; with `UCX_MEM_MMAP_HOOK_MODE=none` it patches
/// nothing. A further call checks the hooks again, and covers the libraries loaded since.
///
/// UCX's handlers then run inside `munmap` and `free`, as they do under its own hooks, and on the
/// thread of any other monitor that is running. They take UCX's locks, so this is outside the
/// promise that no monitor takes part in a lock cycle.
pub fn feed_ucx() -> Result<(), Refusal> {
    // libucm needs libucs without saying so. Loading may patch libc, so the hooks come after it.
    let outcome = load(c"libucs.so.0").and_then(feed_ucx_copy);
    let refusal = outcome.as_ref().err().map(|why| Status::new(State::NotFed, why));
    let ready = || Status::new(State::Ready, "it hears of changes; its caches are not counted");
    report::note_peer("UCX", "", move || {
        let blind = ucx_blind_spot().map(|spot| Status::new(State::Ready, spot));
        refusal.clone().or(blind).unwrap_or_else(ready)
    });
    outcome
}

/// As [`feed_ucx`], for the copy of UCX that `library` is part of. A process may have several.
pub fn feed_ucx_copy(library: Library) -> Result<(), Refusal> {
    with_stack_room(|| feed(library))
}

/// What a fed UCX may have missed, in words.
pub fn ucx_blind_spot() -> Option<impl fmt::Display> {
    let spot = monitor_memhooks::MONITOR.blind_spot();
    let spot =
        spot.filter(|it| !matches!(it.unheard(), Unheard::DiscardsSoon | Unheard::NotKnownYet))?;
    Some(fmt::from_fn(move |f| write!(f, "it may have missed changes: {spot}")))
}

fn feed(library: Library) -> Result<(), Refusal> {
    /// The address of `ucm_vm_munmap` in each copy that is fed.
    static FED: Fed<usize> = Fed::new();
    let hooks = monitor_memhooks::MONITOR;
    hooks.start().map_err(|why| {
        Refusal::new(heap::text(format_args!("UCX can only be fed by `memhooks`: {why}")))
    })?;
    check_hooks();
    // SAFETY: the types are those of `ucm/api/ucm.h`.
    let (set_external, vm_munmap): (unsafe extern "C" fn(c_int), VmMunmap) = unsafe {
        (function(library, c"ucm_set_external_event")?, function(library, c"ucm_vm_munmap")?)
    };
    if FED.iter().any(|fed| *fed == vm_munmap as usize) {
        return Ok(());
    }
    keep_library_loaded()?;
    // Threads that race here subscribe twice, which only repeats events.
    let place = Fed::place(vm_munmap as usize)?;
    let subscription = subscribe_inline(USER_SPACE, Sink { vm_munmap }).map_err(not_subscribed)?;
    std::mem::forget(subscription);
    // SAFETY: no preconditions. UCX now trusts that someone reports unmaps, and someone does.
    unsafe { set_external(UCM_EVENT_VM_UNMAPPED) };
    FED.add(place);
    report::note_monitor(hooks.name());
    Ok(())
}

/// Mends the hooks if another patcher has disturbed them, and has large new libraries searched for
/// system calls. A cache of ours does that at each miss. It costs a few loads if there is nothing to do.
pub fn check_hooks() {
    let _ = monitor_memhooks::MONITOR.watch(USER_SPACE, Role::Sole);
}

type VmMunmap = unsafe extern "C" fn(usize, usize);

struct Sink {
    vm_munmap: VmMunmap,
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
