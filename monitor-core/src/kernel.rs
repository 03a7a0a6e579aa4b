//! Small questions to the kernel. Nothing here allocates, locks or panics.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

/// The major and minor version of the running kernel.
pub fn kernel_version() -> Option<(u32, u32)> {
    let mut names = MaybeUninit::<libc::utsname>::uninit();
    // SAFETY: on success the call fills the structure with C strings.
    let release = unsafe {
        (libc::uname(names.as_mut_ptr()) == 0)
            .then(|| CStr::from_ptr(names.assume_init_ref().release.as_ptr()))?
    };
    let mut numbers = release.to_str().ok()?.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Sleeps for at least `time`. Unlike `std`'s sleep, it does not panic if the call is denied.
pub fn nap(time: Duration) {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        // SAFETY: the structure outlives the call, and the remainder is not asked for.
        unsafe { libc::syscall(libc::SYS_nanosleep, &timespec(left), 0_usize) };
    }
}

pub(crate) fn timespec(time: Duration) -> libc::timespec {
    libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() }
}
