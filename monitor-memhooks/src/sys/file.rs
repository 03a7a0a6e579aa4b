//! Reading files, without `std`'s allocations for a long path or a file of unknown length.

use super::kernel::try_call;
use mrcache_process::heap::NoMemory;
use std::io;
use std::mem::ManuallyDrop;

/// A file that is open for reading.
pub(crate) struct File(usize);

impl File {
    pub(crate) fn open(path: &[u8]) -> io::Result<Self> {
        Self::open_with(path, libc::O_RDONLY)
    }

    /// What `stat` says about a path. The file is not opened, which a device would notice.
    pub(crate) fn status_at(path: &[u8]) -> io::Result<libc::stat> {
        Self::open_with(path, libc::O_PATH)?.status()
    }

    /// A descriptor that stays its owner's.
    pub(crate) fn borrowed(fd: usize) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self(fd))
    }

    fn open_with(path: &[u8], flags: i32) -> io::Result<Self> {
        let mut name = Vec::new();
        name.try_reserve_exact(path.len() + 1).map_err(NoMemory::from)?;
        name.extend_from_slice(path);
        name.push(0);
        let flags = (flags | libc::O_CLOEXEC) as usize;
        let args = [libc::AT_FDCWD as usize, name.as_ptr() as usize, flags];
        // SAFETY: the name ends in a zero.
        unsafe { try_call(libc::SYS_openat, args) }.map(Self)
    }

    pub(crate) fn descriptor(&self) -> usize {
        self.0
    }

    pub(crate) fn status(&self) -> io::Result<libc::stat> {
        mrcache_process::status_of(self.0 as i32)
    }

    /// Fills `buffer` from `offset` on, or as much of it as the file has. Returns how much.
    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while let rest @ [_, ..] = &mut buffer[filled..] {
            let args = [self.0, rest.as_mut_ptr() as usize, rest.len(), offset as usize + filled];
            // SAFETY: the buffer is writable for its length.
            match unsafe { try_call(libc::SYS_pread64, args) } {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    pub(crate) fn read_all(&self) -> io::Result<Vec<u8>> {
        const STEP: usize = 8192;
        let mut all = Vec::new();
        loop {
            let done = all.len();
            all.try_reserve(STEP).map_err(NoMemory::from)?;
            all.resize(done + STEP, 0);
            let count = self.read_at(done as u64, &mut all[done..])?;
            if count < STEP {
                all.truncate(done + count);
                return Ok(all);
            }
        }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        _ = unsafe { try_call(libc::SYS_close, [self.0]) };
    }
}
