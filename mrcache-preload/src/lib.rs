#![doc = include_str!("../README.md")]

mod libfabric;
mod object;
mod open_mpi;
mod ucx;

use crate::object::Loaded;
use monitor_core::Refusal;
use mrcache::Config;
use mrcache_process::{heap, keeping_errno};
use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::panic::{UnwindSafe, catch_unwind};
use std::ptr::{NonNull, null};
use std::time::Duration;

// The unwinder is linked in. Loading the system's libgcc_s would keep out a newer one that the
// program brings along later, as conda's packages do.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

/// Runs `step` on the library that `address` is in, which then stays loaded.
fn with_library<T>(
    address: *const c_void,
    step: impl FnOnce(Loaded) -> Option<T> + UnwindSafe,
) -> Option<T> {
    let library = Loaded::at(address)?;
    catch_unwind(move || step(library)).ok()?
}

/// Whether the user wants nothing cached.
fn are_monitors_off() -> bool {
    Config::from_env().is_ok_and(|config| {
        config.settings().any(|it| it.key() == "monitors" && heap::text(it.value()) == "none")
    })
}

fn refusal(why: impl Display) -> Refusal {
    Refusal::new(heap::text(why))
}

/// The program is about to call `function` of UCX. If that cannot be fed, this returns its
/// `ucm_vm_munmap`.
#[unsafe(no_mangle)]
extern "C" fn mrcache_feed_loaded_ucx(function: *const c_void) -> Option<NonNull<c_void>> {
    with_library(function, |copy| ucx::feed(copy).err().and(copy.library.address(c"ucm_vm_munmap")))
}

/// UCX's `function` has just made a cache.
///
/// # Safety
/// `name` is null or a C string, and `cache` is that `ucs_rcache_t`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mrcache_note_ucx_cache(
    function: *const c_void,
    name: *const c_char,
    cache: *mut c_void,
) {
    // SAFETY: the caller's promise.
    with_library(function, |copy| unsafe {
        let name = name.as_ref().and_then(|name| CStr::from_ptr(name).to_str().ok());
        ucx::note_cache(copy, name.unwrap_or_default(), cache);
        Some(())
    });
}

/// The program is about to ask a cache of UCX's for a registration.
#[unsafe(no_mangle)]
extern "C" fn mrcache_check_hooks() {
    let _ = catch_unwind(mrcache_peers::loaded::check_hooks);
}

/// The copy of libfabric whose data has `setting` is about to pick a monitor. This returns the name
/// of the one to pick, or null to leave the setting as it is.
#[unsafe(no_mangle)]
extern "C" fn mrcache_choose_libfabric_monitor(setting: *const c_void) -> *const c_char {
    with_library(setting, libfabric::choose_monitor).map_or(null(), CStr::as_ptr)
}

/// The program is about to call `function` of libfabric. This returns 1 if that must take no
/// monitor from anyone else.
#[unsafe(no_mangle)]
extern "C" fn mrcache_feed_loaded_libfabric(function: *const c_void) -> usize {
    with_library(function, |copy| Some(libfabric::feed_late(copy).into())).unwrap_or(0)
}

/// Open MPI has opened the components of its caches, and has yet to make one.
///
/// # Safety
/// `function` is in libopen-pal, and `grdma` is null or that Open MPI's `grdma` component.
#[unsafe(no_mangle)]
unsafe extern "C" fn mrcache_replace_grdma(function: *const c_void, grdma: *mut c_void) {
    with_library(function, |opal| {
        // SAFETY: the caller's promise.
        unsafe { open_mpi::replace(opal.library, grdma.cast()) };
        Some(())
    });
}

/// The program is about to register memory through libibverbs.
#[unsafe(no_mangle)]
extern "C" fn mrcache_before_verbs_registration() {
    let _ = catch_unwind(mrcache_peers::loaded::catch_up_libfabric);
}

/// libibverbs has made a registration.
#[unsafe(no_mangle)]
extern "C" fn mrcache_note_verbs_registration(nanoseconds: u64) {
    let note = || mrcache_report::note_verbs_registration(Duration::from_nanos(nanoseconds));
    let _ = keeping_errno(|| catch_unwind(note));
}

/// This process writes a report even if it uses no peer.
#[unsafe(no_mangle)]
extern "C" fn mrcache_start_report() {
    let _ = catch_unwind(mrcache_report::start);
}
