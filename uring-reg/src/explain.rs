//! What the kernel's refusals mean, in words. Nothing here allocates: memory may be what is lacking.

use mrcache::{AddrRange, RegistrarError};
use mrcache_process::read_file;
use std::io;

const MAX_BUFFER: usize = 1 << 30;

pub(crate) fn because(why: &'static str, error: io::Error) -> RegistrarError {
    RegistrarError::new(error.raw_os_error().unwrap_or(libc::EIO), why)
}

pub(crate) fn no_memory<E>(_: E) -> RegistrarError {
    RegistrarError::new(libc::ENOMEM, "no memory for the registrar's state")
}

/// Why no ring can be made.
pub(crate) fn setup(error: io::Error) -> RegistrarError {
    let mut buffer = [0; 8];
    let sysctl = read_file(c"/proc/sys/kernel/io_uring_disabled", &mut buffer).unwrap_or_default();
    let why = match (error.raw_os_error(), sysctl.trim()) {
        (Some(libc::EPERM), "2") => {
            "io_uring is forbidden by the sysctl kernel.io_uring_disabled=2"
        }
        (Some(libc::EPERM), "1") => {
            "io_uring is forbidden outside the group kernel.io_uring_group, by the sysctl \
             kernel.io_uring_disabled=1"
        }
        (Some(libc::EPERM | libc::EACCES), _) => {
            "io_uring is forbidden by a seccomp filter or a security module; the default profiles \
             of Docker and Podman deny io_uring_setup"
        }
        (Some(libc::ENOSYS), _) => "this kernel has no io_uring, or a seccomp filter hides it",
        (Some(libc::ENOMEM), _) => "no memory for an io_uring; see `ulimit -l`",
        _ => "cannot make an io_uring",
    };
    because(why, error)
}

/// Why a ring gets no buffer table.
pub(crate) fn table(error: io::Error) -> RegistrarError {
    let why = match error.raw_os_error() {
        Some(libc::EBUSY) => "the ring already has registered buffers",
        Some(libc::EOPNOTSUPP) => "the descriptor is not an io_uring",
        Some(libc::EINVAL) => "updating an io_uring's buffers needs Linux 5.13",
        Some(libc::EEXIST) => WRONG_THREAD,
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            "io_uring_register is forbidden by a seccomp filter or the ring's restrictions"
        }
        _ => "cannot give the io_uring a buffer table",
    };
    because(why, error)
}

const WRONG_THREAD: &str =
    "only the thread that issues on an IORING_SETUP_SINGLE_ISSUER ring can register buffers on it";

/// Why a range cannot be pinned.
pub(crate) fn pin(error: io::Error, range: AddrRange) -> RegistrarError {
    let why = match error.raw_os_error() {
        Some(libc::EFAULT | libc::EINVAL) if range.len() > MAX_BUFFER => {
            return RegistrarError::new(libc::EMSGSIZE, "an io_uring buffer is at most 1 GiB");
        }
        Some(libc::EFAULT | libc::EOPNOTSUPP) => {
            "io_uring pins only writable memory, and no shared mapping of a file on disk"
        }
        Some(libc::ENOMEM) => "io_uring counts the pins of all of this user's processes",
        Some(libc::EEXIST) => WRONG_THREAD,
        _ => "io_uring_register",
    };
    because(why, error)
}
