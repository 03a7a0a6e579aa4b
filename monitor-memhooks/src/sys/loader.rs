//! The dynamic loader's lock, under which code is listed and patched.
//!
//! glibc holds it while `dl_iterate_phdr` calls back. It keeps out `dlclose`, and is the one lock
//! that every copy of this library shares. Constructors do not run under it.

use super::maps;
use monitor_core::Refusal;
use monitor_core::internal::{Mapping, without_forks};
use std::ffi::{c_int, c_void};

/// Runs `body` on the process's mappings, while no library is unloaded and no copy of this one
/// swaps a page. A list that is read during a swap may lack the page, and so cut a segment short.
pub(crate) fn with_code_at_rest<T>(
    mut body: impl FnMut(&[Mapping<'_>]) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    unsafe extern "C" fn once(_: *mut libc::dl_phdr_info, _: usize, run: *mut c_void) -> c_int {
        // SAFETY: the pointer is the one passed below.
        unsafe { (*run.cast::<&mut dyn FnMut()>())() };
        1
    }
    without_forks(|| {
        let mut result = Err(Refusal::new("the dynamic loader lists no object"));
        let mut run: &mut dyn FnMut() = &mut || result = maps::with_mappings(&mut body);
        // SAFETY: the callback is used only during the call.
        unsafe { libc::dl_iterate_phdr(Some(once), (&raw mut run).cast()) };
        result
    })
}
