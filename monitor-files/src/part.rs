//! What a range consists of.

use crate::Obstacle;
use crate::area::Area;
use monitor_core::AddrRange;
use mrcache_process::{Mapping, RawFile, for_each_mapping_of, status_of};
use std::ffi::CStr;

const DELETED: &[u8] = b" (deleted)";
/// No hugetlb page that a program can have is larger.
pub(crate) const LARGEST_PAGE: usize =
    if cfg!(target_arch = "x86_64") { 1 << 30 } else { 16 << 30 };

/// The name in the list of mappings, cut short if it is long.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Name([u8; 256]);

impl Name {
    fn new(text: &[u8]) -> Self {
        let mut name = [0; 256];
        name[..255].iter_mut().zip(text).for_each(|(to, from)| *to = *from);
        Self(name)
    }

    pub(crate) fn path(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.path().to_bytes().ends_with(DELETED)
    }
}

/// Whether a mapping that is not private and anonymous is a device's, rather than a regular file's
/// or shared memory.
pub fn is_of_a_device(mapping: &Mapping<'_>) -> bool {
    let starts_with = |start: &[u8]| mapping.name.starts_with(start);
    // A path that is too long is left out.
    if mapping.name.is_empty() || starts_with(b"[anon_shmem:") {
        return false;
    }
    // Drivers' own files, such as `anon_inode:[...]`, have no path. Only a dma-buf pretends to.
    if !starts_with(b"/") || starts_with(b"/dmabuf:") {
        return true;
    }
    let name = Name::new(mapping.name);
    let file =
        (!name.is_deleted()).then(|| RawFile::open_with(name.path(), libc::O_PATH).ok()).flatten();
    match file
        .and_then(|it| status_of(it.descriptor()).ok())
        .filter(|it| it.st_ino == mapping.inode)
    {
        Some(status) => status.st_mode & libc::S_IFMT != libc::S_IFREG,
        None => {
            let memory = [&b"/dev/shm/"[..], b"/dev/hugepages", b"/dev/zero"];
            starts_with(b"/dev/") && !memory.into_iter().any(starts_with)
        }
    }
}

/// Whether a mapping is private and has no file that anybody could open.
pub fn is_private_and_anonymous(mapping: &Mapping<'_>) -> bool {
    let has_no_file = mapping.inode == 0 && !mapping.name.starts_with(b"/")
        || matches!(mapping.name, b"/dev/zero" | b"/anon_hugepage (deleted)");
    has_no_file && !mapping.shared
}

/// Neighbouring mappings that continue each other in one file, or are all anonymous. One mapping
/// becomes several such when parts of it get other rights or advice.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    /// The pages that were asked about.
    pub(crate) wanted: AddrRange,
    /// The first of the mappings, and all of them.
    pub(crate) first: AddrRange,
    extent: AddrRange,
    /// Where in the file `extent` begins.
    offset: u64,
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) name: Name,
    pub(crate) is_shared: bool,
    pub(crate) is_anonymous: bool,
}

/// Visits the parts of `pages` in rising order, until one visit fails.
pub(crate) fn for_each(
    pages: AddrRange,
    mut visit: impl FnMut(&Part) -> Result<(), Obstacle>,
) -> Result<(), Obstacle> {
    let (mut current, mut outcome) = (None::<Part>, Ok(()));
    let mut step = |mapping: &Mapping<'_>| {
        let next = current.as_ref().map_or(pages.start(), |part| part.extent.end());
        if mapping.range.start() > next || current.is_some() && mapping.range.start() < next {
            return Err(Obstacle::NoPages);
        }
        if !current.as_mut().is_some_and(|part| part.take_in(mapping, pages)) {
            current.as_ref().map_or(Ok(()), &mut visit)?;
            current = Some(Part::new(mapping, pages)?);
        }
        Ok(())
    };
    for_each_mapping_of(pages, pages, |mapping| outcome = outcome.and_then(|()| step(mapping)))
        .map_err(|_| Obstacle::NoProc)?;
    outcome?;
    visit(current.as_ref().filter(|it| it.extent.end() >= pages.end()).ok_or(Obstacle::NoPages)?)
}

impl Part {
    fn new(mapping: &Mapping<'_>, pages: AddrRange) -> Result<Self, Obstacle> {
        let is_anonymous = is_private_and_anonymous(mapping);
        if !is_anonymous && is_of_a_device(mapping) {
            return Err(Obstacle::Device);
        }
        let &Mapping { range, offset, device, inode, shared: is_shared, .. } = mapping;
        let wanted = range.intersection(pages).ok_or(Obstacle::NoPages)?;
        let (first, extent, name) = (range, range, Name::new(mapping.name));
        Ok(Self { wanted, first, extent, offset, device, inode, name, is_shared, is_anonymous })
    }

    /// Grows by the next mapping, if that continues it.
    fn take_in(&mut self, next: &Mapping<'_>, pages: AddrRange) -> bool {
        let continues = match self.is_anonymous {
            true => is_private_and_anonymous(next),
            false => {
                self.is_file_of(next)
                    && next.shared == self.is_shared
                    && next.offset == self.offset_of(next.range.start())
            }
        };
        if continues {
            self.extent = self.extent.hull(next.range);
            self.wanted = self.extent.intersection(pages).unwrap_or(self.wanted);
        }
        continues
    }

    fn is_file_of(&self, mapping: &Mapping<'_>) -> bool {
        // A System V segment's number stands in for its inode, and may equal a memfd's.
        let same_name = self.name.path().to_bytes().iter().zip(mapping.name).take(5);
        (mapping.device, mapping.inode) == (self.device, self.inode)
            && same_name.into_iter().all(|(ours, theirs)| ours == theirs)
    }

    /// Whether the kernel lists `area` as a mapping of this part's file.
    pub(crate) fn is_listed_for(&self, area: &Area) -> bool {
        let (first, mut is_listed) = (AddrRange::saturating(area.range().start(), 1), false);
        _ = for_each_mapping_of(first, first, |mapping| is_listed = self.is_file_of(mapping));
        is_listed
    }

    pub(crate) fn offset_of(&self, addr: usize) -> u64 {
        self.offset + (addr - self.extent.start()) as u64
    }

    /// A multiple of its size of page, which the list of mappings does not give. A mapping of huge
    /// pages begins and ends on their borders, in memory and in its file.
    pub(crate) fn alignment(&self) -> usize {
        let borders = self.extent.start() | self.extent.end() | self.offset as usize | LARGEST_PAGE;
        if self.is_anonymous { 1 } else { 1 << borders.trailing_zeros() }
    }

    /// What a mapping from the file must cover: the wanted pages, and the rest of their huge pages.
    /// `block` is a multiple of the size of those, if it is a power of two.
    pub(crate) fn aligned(&self, block: usize) -> AddrRange {
        let unit = if block.is_power_of_two() { block.min(self.alignment()) } else { 1 };
        let start = self.wanted.start() / unit * unit;
        AddrRange::saturating(start, self.wanted.end().next_multiple_of(unit) - start)
    }
}
