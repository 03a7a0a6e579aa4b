#![doc = include_str!("../README.md")]

#[deny(unsafe_code)]
mod feeds;
mod open_mpi;

use mrcache_process::Library;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{UnwindSafe, catch_unwind};

// The unwinder is linked in. Loading the system's libgcc_s would keep out a newer one that the
// program brings along later, as conda's packages do.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

/// Runs `step` on the library that `function` is in, which then stays loaded.
fn with_library(function: *const c_void, step: impl FnOnce(Library) + UnwindSafe) {
    let mut place = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address, and on success gives the name of a loaded object.
    let path = unsafe {
        let is_found = libc::dladdr(function, place.as_mut_ptr()) != 0;
        is_found.then(|| CStr::from_ptr(place.assume_init().dli_fname))
    };
    if let Some(library) = path.and_then(Library::loaded) {
        let _ = catch_unwind(move || step(library));
    }
}

/// The program is about to call `function` of UCX.
#[unsafe(no_mangle)]
extern "C" fn mrcache_feed_loaded_ucx(function: *const c_void) {
    with_library(function, feeds::ucx);
}

/// The program is about to ask a cache of UCX's for a registration.
#[unsafe(no_mangle)]
extern "C" fn mrcache_check_hooks() {
    let _ = catch_unwind(mrcache_peers::internal::check_hooks);
}

/// The program is about to call `function` of libfabric.
#[unsafe(no_mangle)]
extern "C" fn mrcache_feed_loaded_libfabric(function: *const c_void) {
    with_library(function, |library| feeds::libfabric(library, function.addr()));
}

/// Open MPI has opened the components of its caches, and has yet to make one.
///
/// # Safety
/// `function` is in libopen-pal, and `grdma` is null or that Open MPI's `grdma` component.
#[unsafe(no_mangle)]
unsafe extern "C" fn mrcache_replace_grdma(function: *const c_void, grdma: *mut c_void) {
    // SAFETY: the caller's promise.
    with_library(function, |opal| unsafe { open_mpi::replace(opal, grdma.cast()) });
}

/// This process writes a report even if it uses no peer.
#[unsafe(no_mangle)]
extern "C" fn mrcache_start_report() {
    let _ = catch_unwind(mrcache_report::start);
}
