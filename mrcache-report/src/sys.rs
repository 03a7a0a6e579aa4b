//! What the report asks of the system. `std`'s ways to ask would abort without memory.
#![expect(unsafe_code, reason = "it calls libc")]

use mrcache_log::output::write_all;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::secure_variable;
use std::ffi::{CStr, OsStr, c_char};
use std::fmt::{self, Display};
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

unsafe extern "C" {
    static program_invocation_short_name: *const c_char;
}

/// Where launchers put the rank. Those of an MPI come before those of the batch system around it.
const RANK_VARIABLES: [&CStr; 8] = [
    c"OMPI_COMM_WORLD_RANK",
    c"PMIX_RANK",
    c"PMI_RANK",
    c"MV2_COMM_WORLD_RANK",
    c"RANK",
    c"PALS_RANKID",
    c"FLUX_TASK_RANK",
    c"SLURM_PROCID",
];

pub(super) fn rank() -> Option<u64> {
    RANK_VARIABLES.into_iter().find_map(|name| secure_variable(name)?.to_str().ok()?.parse().ok())
}

pub(super) fn program_name() -> impl Display {
    // SAFETY: libc sets it to a C string before any of our code runs.
    OsStr::from_bytes(unsafe { CStr::from_ptr(program_invocation_short_name) }.to_bytes()).display()
}

pub(super) fn host_name() -> impl Display {
    let mut name = [0_u8; 65];
    // SAFETY: it writes no more than the length, which leaves the last zero alone.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    fmt::from_fn(move |f| {
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        OsStr::from_bytes(name.to_bytes()).display().fmt(f)
    })
}

/// The working directory and a slash, or nothing if it has no name.
pub(super) fn working_folder() -> Result<Vec<u8>, NoMemory> {
    let mut path = heap::filled(0_u8, libc::PATH_MAX as usize)?;
    // SAFETY: it writes no more than the length.
    if unsafe { libc::getcwd(path.as_mut_ptr().cast(), path.len()) }.is_null() {
        return Ok(Vec::new());
    }
    path.truncate(CStr::from_bytes_until_nul(&path).map_or(0, CStr::count_bytes));
    heap::push(&mut path, b'/')?;
    Ok(path)
}

/// Whether this process has started another, be that running or ended.
pub(super) fn has_had_children() -> bool {
    // SAFETY: the calls fill in this frame's structures, and `WNOWAIT` reaps no child.
    unsafe {
        let (mut usage, mut child): (libc::rusage, libc::siginfo_t) = (zeroed(), zeroed());
        let any_state = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage.ru_minflt > 0 || libc::waitid(libc::P_ALL, 0, &mut child, any_state) == 0
    }
}

pub(super) fn append(path: &CStr, bytes: &[u8]) -> io::Result<()> {
    let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND | libc::O_CLOEXEC | libc::O_NOCTTY;
    // SAFETY: the path is a C string, and a new descriptor is ours alone.
    match unsafe { libc::open(path.as_ptr(), flags, 0o666) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: as above.
        file => write_all(unsafe { OwnedFd::from_raw_fd(file) }.as_raw_fd(), bytes),
    }
}
