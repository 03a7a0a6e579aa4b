//! Calling several domains at once. A large range takes each NIC a long time, nearly all of it in
//! the kernel and the firmware, and the NICs do not wait for each other.

use crate::{Domain, Region};
use mrcache_process::parallel::in_parallel;
use mrcache_process::{heap, lock};
use std::io;
use std::sync::{Mutex, OnceLock};

/// From this length on, a registration costs far more than starting a thread does.
const LARGE: usize = 8 << 20;
const NAME: &std::ffi::CStr = c"mrcache-verbs";

/// Has `register` try each of `domains` once, if `len` bytes are worth the threads. What it has
/// made is at the domain's index.
///
/// The caller registers the rest in turn. It also finds out why a domain refuses, because the lock
/// limit and the NIC's room can be judged only once the other calls have ended.
pub(crate) fn register_ahead<T: Send + Sync>(
    domains: usize,
    len: usize,
    register: impl Fn(usize) -> Option<T> + Sync,
) -> Vec<OnceLock<T>> {
    if domains == 1 || len < LARGE {
        return Vec::new();
    }
    let made = heap::collect((0..domains).map(|_| OnceLock::new())).unwrap_or_default();
    in_parallel(NAME, made.len(), domains, &|index| {
        _ = register(index).map(|it| made[index].set(it));
    });
    made
}

/// Deregisters regions of `len` bytes, each from the domain at its index. It goes on after a
/// failure, and returns that of the lowest index.
pub(crate) fn deregister(
    domains: &[Domain],
    len: usize,
    regions: impl Iterator<Item = (usize, Region)> + Send,
) -> Result<(), (usize, io::Error)> {
    let (regions, failure) = (Mutex::new(regions), Mutex::new(None));
    in_parallel(NAME, domains.len(), if len < LARGE { 1 } else { domains.len() }, &|_| {
        let next = lock(&regions).next();
        if let Some((index, region)) = next
            && let Err(error) = region.deregister(&domains[index])
            && let mut failure = lock(&failure)
            && failure.as_ref().is_none_or(|(first, _)| index < *first)
        {
            *failure = Some((index, error));
        }
    });
    lock(&failure).take().map_or(Ok(()), Err)
}
