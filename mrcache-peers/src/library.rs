//! Loading a peer, with refusals that name it.

use monitor_core::Refusal;
use mrcache_process::Library;
use mrcache_process::heap::text;
use std::ffi::CStr;

/// The copy that the process has, or else the one on the search path.
pub(crate) fn load(soname: &CStr) -> Result<Library, Refusal> {
    let name = soname.to_str().unwrap_or_default();
    // SAFETY: the peers' constructors are fit to run on any thread.
    unsafe { Library::load(soname) }
        .map_err(|why| Refusal::new(text(format_args!("cannot load {name}: {why}"))))
}

/// # Safety
///
/// `F` is a function pointer of the right type.
pub(crate) unsafe fn function<F: Copy>(peer: Library, name: &CStr) -> Result<F, Refusal> {
    // SAFETY: the caller's promise.
    unsafe { peer.function(name) }.map_err(|why| Refusal::new(text(format_args!("too old: {why}"))))
}
