//! The process's list of mappings, with whole paths: package managers for clusters make long ones.

use super::file::File;
use crate::refusal::failed;
use monitor_core::Refusal;
use mrcache_process::{Mapping, heap, parse_line};
use std::io;

/// Runs `body` on the mappings, in rising order.
pub(crate) fn with_mappings<T>(
    body: impl FnOnce(&[Mapping<'_>]) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    list(body).map_err(|error| failed("cannot read /proc/self/maps", &error))?
}

/// As [`with_mappings`], for a caller that words its own errors.
pub(crate) fn list<T>(body: impl FnOnce(&[Mapping<'_>]) -> T) -> io::Result<T> {
    let read = |path| File::open(path).and_then(|file| file.read_all());
    // The first is empty once the main thread has exited. Under an emulator the second is the
    // emulator's own, in which none of our code is executable.
    let mut text = read(b"/proc/self/maps")?;
    if text.is_empty() {
        text = read(b"/proc/thread-self/maps")?;
    }
    let lines = || text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    let mut mappings = Vec::new();
    mappings.try_reserve_exact(lines().count()).map_err(heap::NoMemory::from)?;
    for line in lines() {
        mappings.push(parse_line(line).ok_or(io::ErrorKind::InvalidData)?);
    }
    Ok(body(&mappings))
}

/// The executable mappings. Patching splits a segment, so the pieces are joined again.
pub(crate) fn segments<'a>(mappings: &[Mapping<'a>]) -> impl Iterator<Item = Mapping<'a>> {
    let mut pieces = mappings.iter().filter(|it| it.readable && it.executable).peekable();
    let origin = |it: &Mapping<'a>| (it.name, (it.range.start() as u64).wrapping_sub(it.offset));
    std::iter::from_fn(move || {
        let mut segment = *pieces.next()?;
        // The list may repeat a piece if it changes while it is read.
        while let Some(next) = pieces.next_if(|next| {
            next.range.start() <= segment.range.end() && origin(next) == origin(&segment)
        }) {
            segment.range = segment.range.hull(next.range);
        }
        Some(segment)
    })
}
