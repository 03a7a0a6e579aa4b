//! Keeping code in place while it is patched.

use super::file::File;
use super::{kernel, maps};
use monitor_core::Refusal;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::{Mapping, Turns, wait_at_most, without_forks};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

/// Runs `body` on the process's mappings, while no other thread swaps a page of code that may be in
/// use. A list that is read during a swap may lack the page, and so cut a segment short.
///
/// A process may hold several copies of this library. They take turns through a lock on a file that
/// only this process has, because a request must not wait for the loader's lock.
pub(crate) fn with_code_at_rest<T>(
    body: impl FnOnce(&[Mapping<'_>]) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    static TURNS: Turns = Turns::new();
    TURNS.take(|| {
        let file = File::open(b"/proc/self/fd").ok();
        let lock = |how: c_int| {
            // SAFETY: the call takes two numbers.
            file.as_ref()
                .map(|it| unsafe { kernel::call(libc::SYS_flock, [it.descriptor(), how as usize]) })
        };
        let has_turn = || lock(libc::LOCK_EX | libc::LOCK_NB) != Some(Err(libc::EWOULDBLOCK));
        wait_at_most(Duration::from_secs(5), has_turn);
        let result = maps::with_mappings(body);
        // Closing would not do, because a child may have inherited the descriptor.
        lock(libc::LOCK_UN);
        result
    })
}

/// Runs `body` while the loader cannot unmap the object at `addr`, which it has loaded from `path`.
/// The result is `None` if the loader has no object there, or has one whose loading may yet fail.
/// This waits for any `dlopen` that is under way, so it is not for a request.
pub(crate) fn while_loaded<T>(
    addr: usize,
    path: &[u8],
    mut body: impl FnMut() -> T,
) -> Result<Option<T>, NoMemory> {
    unsafe extern "C" fn once(_: *mut libc::dl_phdr_info, _: usize, run: *mut c_void) -> c_int {
        // SAFETY: the pointer is the one passed below.
        unsafe { (*run.cast::<&mut dyn FnMut()>())() };
        1
    }
    let object = || {
        const RTLD_DL_LINKMAP: c_int = 2;
        let (mut info, mut object) = (MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: it takes any address, and fills in the two places.
        unsafe { libc::dladdr1(addr as _, info.as_mut_ptr(), &mut object, RTLD_DL_LINKMAP) };
        Some(object).filter(|it| !it.is_null())
    };
    if object().is_none() {
        return Ok(None);
    }
    let path = heap::collect(path.iter().copied().chain([0]))?;
    // SAFETY: the path ends in a zero, and nothing is loaded. A handle is what `object` returns, and
    // is closed once. The callback is used only during its call.
    without_forks(|| unsafe {
        let handle = libc::dlopen(path.as_ptr().cast(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let mut result = (object() == Some(handle)).then(&mut body);
        if handle.is_null() {
            libc::dlerror();
        } else {
            libc::dlclose(handle);
        }
        // An object with no name here, as in another namespace, is kept by the lock that glibc holds
        // while `dl_iterate_phdr` calls back. That comes second, because a profiler's `malloc` may
        // wait for a thread that waits for this lock.
        if result.is_none() && object().is_some() {
            let mut run: &mut dyn FnMut() = &mut || result = Some(body());
            libc::dl_iterate_phdr(Some(once), (&raw mut run).cast());
        }
        Ok(result)
    })
}
