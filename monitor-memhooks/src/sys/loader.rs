//! The dynamic loader's lock, under which code is listed and patched.
//!
//! glibc holds it while `dl_iterate_phdr` calls back. It keeps out `dlclose`, and is the one lock
//! that every copy of this library shares. Constructors do not run under it.

use super::maps;
use monitor_core::Refusal;
use mrcache_process::{Mapping, without_forks};
use std::ffi::{c_int, c_void};

/// Runs `body` on the process's mappings, while no library is unloaded and no copy of this one
/// swaps a page. A list that is read during a swap may lack the page, and so cut a segment short.
pub(crate) fn with_code_at_rest<T>(
    mut body: impl FnMut(&[Mapping<'_>]) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    with_loader_at_rest(|| maps::with_mappings(&mut body))
}

/// Runs `body` under the loader's lock, and while no other thread forks.
pub(crate) fn with_loader_at_rest<T>(
    mut body: impl FnMut() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    unsafe extern "C" fn once(_: *mut libc::dl_phdr_info, _: usize, run: *mut c_void) -> c_int {
        // SAFETY: the pointer is the one passed below.
        unsafe { (*run.cast::<&mut dyn FnMut()>())() };
        1
    }
    without_forks(|| {
        let mut result = Err(Refusal::new("the dynamic loader lists no object"));
        let mut run: &mut dyn FnMut() = &mut || result = body();
        // SAFETY: the callback is used only during the call.
        unsafe { libc::dl_iterate_phdr(Some(once), (&raw mut run).cast()) };
        result
    })
}

/// Runs `body` where the thread cannot be cancelled. Cancelling a thread unwinds it, which Rust
/// does not allow for, and which would leave forks held off.
pub(crate) fn uncancellable<T>(body: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    let mut old = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old);
    let result = body();
    pthread_setcancelstate(old, &mut 0);
    result
}
