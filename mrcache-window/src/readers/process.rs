//! One-sided reads between the processes of one machine.

use crate::collective::agree::Subject;
use crate::collective::directory::{Descriptor, Directory};
use crate::{Error, ErrorKind, Group, Remote, RemoteRead};
use mrcache_process::read_file;
use std::os::unix::fs::MetadataExt;
use std::{fmt, fs, io, process};
use xxhash_rust::xxh64::xxh64;

/// Reads with `process_vm_readv`, which ignores keys and takes virtual addresses.
///
/// The kernel asks for the right to trace the peer. Where Yama's `ptrace_scope` is 1, each rank
/// grants it with `prctl(PR_SET_PTRACER)`, as Open MPI's shared-memory transport does.
pub struct ProcessRead {
    /// A descriptor's key is the process's id, and its id says where that number is valid.
    directory: Directory,
    namespace: u64,
}

impl ProcessRead {
    /// Collective: learns each rank's process. Reading a rank on another machine is an error.
    pub fn connect(group: &dyn Group) -> Result<Self, Error> {
        let (namespace, directory) = Directory::exchange(group, Subject::ProcessRead, || {
            let failed = |cause| Error::from(cause).within(ErrorKind::Read, "reading /proc failed");
            let id = namespace().map_err(failed)?;
            Ok((id, Descriptor { base: Remote::new(0, process::id().into()), len: 0, id }))
        })?;
        Ok(Self { directory, namespace })
    }

    /// The process id of `rank`, for the transport's own `process_vm_writev`.
    pub fn pid(&self, rank: usize) -> Result<u32, Error> {
        let peer = self.directory.get(rank)?;
        if peer.id != self.namespace {
            let message = "it is on another machine, or in another PID namespace";
            return Err(Error::new(ErrorKind::Read, message).on(rank));
        }
        Ok(peer.base.key() as u32)
    }
}

fn namespace() -> io::Result<u64> {
    let mut buffer = [0; 64];
    let boot = read_file(c"/proc/sys/kernel/random/boot_id", &mut buffer)?;
    Ok(xxh64(boot.as_bytes(), fs::metadata("/proc/self/ns/pid")?.ino()))
}

impl RemoteRead for ProcessRead {
    fn read(&self, rank: usize, from: Remote, into: &mut [u8]) -> Result<(), Error> {
        let pid = self.pid(rank)? as libc::pid_t;
        let mut done = 0;
        while done < into.len() {
            let (rest, addr) = (&mut into[done..], from.plus(done as u64).addr());
            let local = libc::iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() };
            let remote = libc::iovec { iov_base: addr as *mut _, iov_len: rest.len() };
            // SAFETY: only `rest` is written, and the kernel checks the other side.
            match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
                ..0 => return Err(io::Error::last_os_error().into()),
                0 => return Err(Error::new(ErrorKind::Read, "the kernel copied nothing")),
                count => done += count as usize,
            }
        }
        Ok(())
    }
}

impl fmt::Debug for ProcessRead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessRead").field("ranks", &self.directory.size()).finish_non_exhaustive()
    }
}
