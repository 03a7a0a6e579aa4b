//! What the kernel's refusals mean, in words.

use mrcache::{AddrRange, RegistrarError};
use std::{fs, io};

const MAX_BUFFER: usize = 1 << 30;

/// Why no ring can be made.
pub(crate) fn setup(error: io::Error) -> io::Error {
    let sysctl = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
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
    because(why, &error)
}

/// Why a ring gets no buffer table.
pub(crate) fn table(error: io::Error) -> io::Error {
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
    because(why, &error)
}

const WRONG_THREAD: &str =
    "only the thread that issues on an IORING_SETUP_SINGLE_ISSUER ring can register buffers on it";

/// Why a range cannot be pinned. It allocates nothing, as memory may be what is lacking.
pub(crate) fn pin(error: &io::Error, range: AddrRange) -> RegistrarError {
    let errno = error.raw_os_error().unwrap_or(libc::EIO);
    let why = match errno {
        libc::EFAULT | libc::EINVAL if range.len() > MAX_BUFFER => {
            return RegistrarError::new(libc::EMSGSIZE, "an io_uring buffer is at most 1 GiB");
        }
        libc::EFAULT | libc::EOPNOTSUPP => {
            "io_uring pins only writable memory, and no shared mapping of a file on disk"
        }
        libc::ENOMEM => "io_uring counts the pins of all of this user's processes",
        libc::EEXIST => WRONG_THREAD,
        _ => "io_uring_register",
    };
    RegistrarError::new(errno, why)
}

fn because(why: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{why}: {error}"))
}
