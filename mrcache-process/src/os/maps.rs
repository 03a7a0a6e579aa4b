//! Reads the process's list of mappings. Safe on the event path: it does not allocate, lock or
//! panic. It may change `errno`.

use crate::os::kernel::RawFile;
use crate::os::lines::split_lines;
use monitor_range::AddrRange;
use std::io;
use std::ops::ControlFlow;

/// One line of `/proc/self/maps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are the file's columns")]
pub struct Mapping<'a> {
    pub range: AddrRange,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    /// The path or the bracketed name. A long one is cut short.
    pub name: &'a [u8],
}

/// Visits the mappings in rising order. If they change meanwhile, the list may mix old and new.
pub fn for_each_mapping(visit: impl FnMut(&Mapping<'_>) -> ControlFlow<()>) -> io::Result<()> {
    let file = open_maps()?;
    parse_mappings(|buffer| file.read(buffer), visit)
}

/// How many mappings the process has. It takes as long as listing them.
pub fn count_mappings() -> io::Result<usize> {
    let mut count = 0;
    let visit = |_: &Mapping<'_>| {
        count += 1;
        ControlFlow::Continue(())
    };
    for_each_mapping(visit).map(|()| count)
}

pub(super) fn open_maps() -> io::Result<RawFile> {
    // `/proc/self` is empty once the main thread has exited; `thread-self` needs Linux 3.17.
    RawFile::open(c"/proc/thread-self/maps").or_else(|_| RawFile::open(c"/proc/self/maps"))
}

/// Parses what `read` yields. A malformed line is an error, so that no mapping is overlooked.
pub(super) fn parse_mappings(
    read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    mut visit: impl FnMut(&Mapping<'_>) -> ControlFlow<()>,
) -> io::Result<()> {
    split_lines::<256>(read, |line| Ok(visit(&parse_line(line).ok_or(io::ErrorKind::InvalidData)?)))
}

/// Parses one line, without its newline.
pub fn parse_line(line: &[u8]) -> Option<Mapping<'_>> {
    let number =
        |text: &[u8], radix: u32| u64::from_str_radix(str::from_utf8(text).ok()?, radix).ok();
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut bounds = fields.next()?.splitn(2, |&byte| byte == b'-');
    let (start, end) = (number(bounds.next()?, 16)?, number(bounds.next()?, 16)?);
    let &[read, write, execute, share] = fields.next()? else {
        return None;
    };
    Some(Mapping {
        range: AddrRange::new(start.try_into().ok()?, end.checked_sub(start)?.try_into().ok()?)?,
        readable: read == b'r',
        writable: write == b'w',
        executable: execute == b'x',
        shared: share == b's',
        offset: number(fields.next()?, 16)?,
        device: {
            let mut parts = fields.next()?.splitn(2, |&byte| byte == b':');
            libc::makedev(number(parts.next()?, 16)? as u32, number(parts.next()?, 16)? as u32)
        },
        inode: number(fields.next()?, 10)?,
        name: fields.next().unwrap_or_default().trim_ascii_start(),
    })
}

#[cfg(test)]
mod tests;
