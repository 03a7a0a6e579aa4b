//! Real pins: io_uring writes from a fixed buffer to a file in memory.

use crate::best;
use anyhow::{Result, ensure};
use mrcache::{Access, Cache, Config};
use std::fs::File;
use std::os::fd::FromRawFd;
use uring_reg::Uring;

/// The time of one write of `size` bytes, with its acquire and release unless `in_advance`.
pub fn transfer(options: &str, size: usize, in_advance: bool) -> Result<Vec<f64>> {
    let cache = Cache::new(Uring::new()?, Config::default().with_options(options)?)?;
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"sink".as_ptr(), libc::MFD_CLOEXEC) };
    ensure!(fd >= 0, "memfd_create: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    let sink = unsafe { File::from_raw_fd(fd) };
    let buffer = vec![1_u8; size];
    let acquire = || cache.acquire(&buffer, Access::LOCAL_WRITE);
    let kept = in_advance.then(acquire).transpose()?;
    let write = |handle: &mrcache::Handle<Uring>| {
        ensure!(
            cache.registrar().write_fixed(&sink, handle.key(), &buffer, Some(0))? == size,
            "a short write"
        );
        Ok(())
    };
    let round = |_| kept.as_ref().map_or_else(|| write(&acquire()?), write);
    Ok(vec![best(10, 100, || (0..100).try_for_each(round))?])
}
