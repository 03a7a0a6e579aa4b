//! Asking the kernel about single mappings, through `PROCMAP_QUERY` of `linux/fs.h`.
//! Nothing here allocates, locks or panics.

use super::maps::{Mapping, open_maps, parse_mappings};
use monitor_range::AddrRange;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::RawFd;

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<MapQuery>(b'f' as u32, 17);

/// `struct procmap_query`.
#[repr(C)]
#[derive(Default)]
struct MapQuery {
    size: u64,
    query_flags: u64,
    query_addr: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name_addr: u64,
    build_id_addr: u64,
}

/// The mapping that contains `addr`, given the process's `maps` file. It needs Linux 6.11.
/// A name that does not fit in `name` is left out.
pub fn query_mapping(maps: RawFd, addr: usize, name: &mut [u8]) -> io::Result<Option<Mapping<'_>>> {
    let mut query = MapQuery {
        size: size_of::<MapQuery>() as u64,
        query_addr: addr as u64,
        name_size: name.len() as u32,
        name_addr: if name.is_empty() { 0 } else { name.as_mut_ptr() as u64 },
        ..MapQuery::default()
    };
    // SAFETY: this is `struct procmap_query`, and `name` is writable for its length.
    if unsafe { libc::ioctl(maps, PROCMAP_QUERY, &raw mut query) } != 0 {
        let error = io::Error::last_os_error();
        return match error.raw_os_error() {
            Some(libc::ENOENT) => Ok(None),
            Some(libc::ENAMETOOLONG) if !name.is_empty() => query_mapping(maps, addr, &mut []),
            _ => Err(error),
        };
    }
    if !(query.start..query.end).contains(&query.query_addr) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(Some(Mapping {
        range: AddrRange::saturating(query.start as usize, (query.end - query.start) as usize),
        readable: query.flags & 1 != 0,
        writable: query.flags & 2 != 0,
        executable: query.flags & 4 != 0,
        shared: query.flags & 8 != 0,
        offset: query.offset,
        device: libc::makedev(query.device[0], query.device[1]),
        inode: query.inode,
        name: name.get(..query.name_size.saturating_sub(1) as usize).unwrap_or_default(),
    }))
}

/// Visits the mappings that hold `pages` in rising order, at least up to the first hole.
///
/// A kernel that answers no queries has to list all that comes before them. So that the work is
/// not wasted, all the mappings that overlap `nearby` are then visited.
pub fn for_each_mapping_of(
    pages: AddrRange,
    nearby: AddrRange,
    mut visit: impl FnMut(&Mapping<'_>),
) -> io::Result<()> {
    let (file, mut next, mut name) = (open_maps()?, pages.start(), [0; 512]);
    while next < pages.end() {
        match query_mapping(file.descriptor(), next, &mut name) {
            Ok(None) => break,
            Ok(Some(mapping)) => {
                visit(&mapping);
                next = mapping.range.end();
            }
            Err(error) if next > pages.start() => return Err(error),
            Err(_) => {
                let visit = |mapping: &Mapping<'_>| {
                    if mapping.range.start() >= nearby.end() {
                        return ControlFlow::Break(());
                    }
                    if mapping.range.overlaps(nearby) {
                        visit(mapping);
                    }
                    ControlFlow::Continue(())
                };
                return parse_mappings(|buffer| file.read(buffer), visit);
            }
        }
    }
    Ok(())
}
