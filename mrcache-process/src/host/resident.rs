//! Keeping this code mapped: hooks, threads and thread-exit handlers point into it for good.

use crate::fork::without_forks;
use crate::os::heap::NoMemory;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Makes `dlclose` leave the object that contains this crate loaded, and readies the starting
/// of threads.
///
/// The first call takes the dynamic loader's lock, under which constructors run. Opening a cache
/// makes that call, so the later ones, also in a forked child, are free and suit a request.
pub fn keep_library_loaded() -> Result<(), NoMemory> {
    static KEPT: AtomicBool = AtomicBool::new(false);
    // musl unloads nothing.
    if KEPT.load(Relaxed) || cfg!(target_env = "musl") {
        return Ok(());
    }
    super::glibc::learn_about_threads();
    let loader_state = super::library::Library::GLOBAL.address(c"_rtld_global");
    let mut ours = MaybeUninit::<libc::Dl_info>::zeroed();
    let mut program = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address and fills the structures, which are valid as zeroes. The
    // name stays valid while this code runs. With `RTLD_NOLOAD` nothing is loaded or initialised.
    without_forks(|| unsafe {
        loader_state.and_then(super::loader_lock::find);
        libc::dladdr((&raw const KEPT).cast(), ours.as_mut_ptr());
        libc::dladdr(libc::getauxval(libc::AT_PHDR) as *const _, program.as_mut_ptr());
        let (ours, program) = (ours.assume_init(), program.assume_init());
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // The program itself, static or not, is never unloaded. Any other object is loaded
        // already, so the loader can lack nothing but memory.
        if ours.dli_fbase != program.dli_fbase && libc::dlopen(ours.dli_fname, flags).is_null() {
            return Err(NoMemory);
        }
        KEPT.store(true, Relaxed);
        Ok(())
    })
}

/// Adds an exit handler. glibc does that under a lock which a child would inherit.
pub fn at_exit(handler: extern "C" fn()) -> Result<(), NoMemory> {
    keep_library_loaded()?;
    // SAFETY: the handler stays mapped.
    without_forks(|| if unsafe { libc::atexit(handler) } == 0 { Ok(()) } else { Err(NoMemory) })
}
