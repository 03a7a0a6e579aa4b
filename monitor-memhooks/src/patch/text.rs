//! The loaded code that needs hooks, and the sites in it.
//!
//! Sites are looked for in the file, where no other patcher or debugger has been.

use super::failure::{Failure, is_shortage};
use crate::arch::{self, Origin, SearchError, Site};
use crate::refusal::{because, failed, named};
use crate::sys::file::File;
use crate::sys::maps::segments;
use crate::sys::scratch::Scratch;
use monitor_core::{AddrRange, Refusal};
use mrcache_process::heap::NoMemory;
use mrcache_process::{Mapping, heap};
use std::io;

/// The executable segment of one object.
pub(crate) struct Text {
    range: AddrRange,
    path: Vec<u8>,
    /// Where the segment starts in the file.
    offset: u64,
    /// Sites with one end are choices, of which one is enough.
    sites: Vec<Original>,
}

/// A site, with its original bytes and then zeroes.
pub(crate) type Original = (Site, [u8; arch::LONGEST_TRAMPOLINE]);

/// The segments that contain the `anchors`, which are in objects that stay loaded.
pub(crate) fn resident(
    mappings: &[Mapping<'_>],
    anchors: impl IntoIterator<Item = usize>,
) -> Result<Vec<Text>, Refusal> {
    let mut texts: Vec<Text> = Vec::new();
    for anchor in anchors.into_iter().map(|addr| AddrRange::saturating(addr, 1)) {
        if texts.iter().any(|text| text.range.contains(anchor)) {
            continue;
        }
        let segment = segments(mappings)
            .find(|segment| segment.range.contains(anchor))
            .ok_or(Refusal::new("libc's code cannot be read"))?;
        let (start, len) = (segment.range.start() as *const u8, segment.range.len());
        // SAFETY: the segment is readable, and stays loaded.
        let loaded = unsafe { std::slice::from_raw_parts(start, len) };
        // After an upgrade or a `chroot` the path leads nowhere, or to another build. A shortage
        // is no reason to settle for the loaded code, as what is found here is kept for good.
        let mut file = match read_file(&segment) {
            Err(error) if is_shortage(&error) => return Err(unreadable(&segment, &error)),
            other => other.ok(),
        };
        let code = file.as_mut().map(|file| &*file.bytes());
        let code = code.filter(|code| code.get(..256) == loaded.get(..256)).unwrap_or(loaded);
        heap::push(&mut texts, Text::new(&segment, code)?)?;
    }
    Ok(texts)
}

/// Not on the heap: freeing a block this large would raise glibc's thresholds for the program.
fn read_file(segment: &Mapping<'_>) -> io::Result<Scratch> {
    let file = File::open(segment.name)?;
    let mut code = Scratch::anonymous(segment.range.len())?;
    file.read_at(segment.offset, code.bytes())?;
    Ok(code)
}

fn unreadable(segment: &Mapping<'_>, error: &io::Error) -> Refusal {
    failed(format_args!("cannot read {}", named(segment.name)), error)
}

impl Text {
    pub(crate) fn range(&self) -> AddrRange {
        self.range
    }

    pub(crate) fn path(&self) -> &[u8] {
        &self.path
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn sites(&self) -> &[Original] {
        &self.sites
    }

    /// Finds the sites in `code`, which is what the `segment` held when it was loaded.
    pub(crate) fn new(segment: &Mapping<'_>, code: &[u8]) -> Result<Self, Failure> {
        let found = arch::find_sites(code).map_err(|error| match error {
            SearchError::NoMemory => heap::NoMemory.into(),
            SearchError::UnknownCode { offset } => Failure::Lasting(because(format_args!(
                "{} makes a memory call at offset {:#x} in a way that cannot be patched",
                named(segment.name),
                segment.offset + offset as u64,
            ))),
        })?;
        let mut text = Self::without_sites(segment)?;
        found.iter().try_for_each(|site| text.add(*site, 0, &code[site.at..site.end]))?;
        Ok(text)
    }

    pub(crate) fn without_sites(segment: &Mapping<'_>) -> Result<Self, NoMemory> {
        let path = heap::collect(segment.name.iter().copied())?;
        Ok(Self { range: segment.range, path, offset: segment.offset, sites: Vec::new() })
    }

    /// Adds a site with these `bytes`, whose offsets count from `start` bytes into the segment.
    pub(crate) fn add(&mut self, site: Site, start: usize, bytes: &[u8]) -> Result<(), NoMemory> {
        let mut original = [0; _];
        original[..bytes.len()].copy_from_slice(bytes);
        heap::push(
            &mut self.sites,
            (Site { at: start + site.at, end: start + site.end, ..site }, original),
        )
    }

    /// Makes it count as code other than libc's, and drops each site that is not to be kept.
    pub(crate) fn narrow(&mut self, mut keep: impl FnMut(&Site) -> bool) {
        self.sites.retain(|(site, _)| keep(site));
        self.sites.iter_mut().for_each(|(site, _)| site.origin = Origin::Program);
    }
}
