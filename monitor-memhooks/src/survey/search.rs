//! Searching one segment of code for system calls. It reads the file, and changes nothing.

use super::functions::Functions;
use super::image::Image;
use crate::arch;
use crate::arch::findings::{Code, Findings, Function};
use crate::hook::verdict;
use crate::patch::Failure;
use crate::patch::text::Text;
use crate::refusal::{failed, named};
use crate::sys::kernel;
use crate::sys::scratch::Scratch;
use monitor_core::{AddrRange, Unheard};
use mrcache_process::Mapping;
use mrcache_process::heap::NoMemory;
use std::io;
use std::ops::Range;

/// How much code is read at a time, and how much more on either side of it.
const WINDOW: usize = 120 << 10;
const MARGIN: usize = 4 << 10;
/// A longer function is treated as none, which bounds the time and memory for one call.
const LONGEST_FUNCTION: usize = 256 << 10;

/// What a segment has that may change pages.
pub(super) struct Calls {
    /// Those that can be patched.
    pub(super) text: Text,
    /// The worst that another call may do, and its offset in the file.
    pub(super) unpatchable: Option<(Unheard, usize)>,
}

/// One section of code, of which a stretch is at hand.
pub(super) struct Section<'a> {
    object: &'a Object<'a>,
    in_file: Range<usize>,
    /// The offset of the stretch in the section, and its bytes.
    window: (usize, &'a [u8]),
}

/// What is known of the object that the sections are in.
pub(super) struct Object<'a> {
    image: &'a Image<'a>,
    functions: Functions<'a>,
}

impl<'a> Object<'a> {
    pub(super) fn of(image: &'a Image<'a>) -> Result<Self, NoMemory> {
        Ok(Self { image, functions: Functions::of(image)? })
    }

    pub(super) fn section(&'a self, in_file: Range<usize>) -> Section<'a> {
        Section { object: self, in_file, window: (0, &[]) }
    }
}

impl Code for Section<'_> {
    fn bytes(&self, offsets: Range<usize>) -> &[u8] {
        let (start, end) = (offsets.start, offsets.end.min(self.in_file.len()));
        let (first, window) = self.window;
        let at_hand = window.get(start.wrapping_sub(first)..end.wrapping_sub(first));
        let base = self.in_file.start;
        at_hand.unwrap_or_else(|| self.object.image.bytes(base.saturating_add(start)..base + end))
    }

    fn function_at(&self, offset: usize) -> Option<Function> {
        let function = self.object.functions.around(&self.in_file, offset)?;
        (function.code.len() <= LONGEST_FUNCTION).then_some(function)
    }

    #[cfg(target_arch = "x86_64")]
    fn address(&self) -> usize {
        self.object.image.address_of(self.in_file.start).unwrap_or(0) as usize
    }

    #[cfg(target_arch = "x86_64")]
    fn constant(&self, addr: usize, len: usize) -> Option<&[u8]> {
        let start = self.object.image.loaded_from(addr as u64).filter(|it| it.len() >= len)?.start;
        Some(self.object.image.bytes(start..start + len))
    }

    #[cfg(target_arch = "x86_64")]
    fn has_go(&self) -> bool {
        self.object.image.section_header(b".go.buildinfo").is_some()
    }
}

/// Whether the library at `path` makes memory calls on libc's behalf, and so is searched as libc is.
///
/// `dlmopen` brings in a second libc. Old glibc has wrappers in libpthread. UCX diverts `brk` to an
/// instruction of its own.
pub(super) fn is_like_libc(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    ["libc.so", "libc-2.", "libpthread.so", "libpthread-2.", "libucm.so"]
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Whether the segment is the executable's own.
pub(super) fn is_program(segment: &Mapping<'_>) -> bool {
    segment.range.contains(AddrRange::saturating(kernel::entry_point(), 1))
}

pub(super) fn unreadable(segment: &Mapping<'_>, error: &io::Error) -> Failure {
    let why = failed(format_args!("cannot read the code of {}", named(segment.name)), error);
    // A file that has shrunk meanwhile is read again later.
    if error.kind() == io::ErrorKind::UnexpectedEof {
        Failure::Shortage(why)
    } else {
        Failure::of(error, why)
    }
}

pub(super) fn search(segment: &Mapping<'_>, image: &Image<'_>) -> Result<Calls, Failure> {
    let calls = if is_like_libc(segment.name) {
        let end = image.code(segment).map(|section| section.end).max().unwrap_or(0);
        let text = Text::new(segment, image.bytes(segment.offset as usize..end))?;
        Calls { text, unpatchable: None }
    } else {
        search_sections(segment, image).map_err(|error| unreadable(segment, &error))?
    };
    image.check().map_err(|error| unreadable(segment, &error))?;
    Ok(calls)
}

fn search_sections(segment: &Mapping<'_>, image: &Image<'_>) -> io::Result<Calls> {
    // A library that can set up rings is often loaded by programs that never ask it to, but a
    // program that calls liburing itself means to have one.
    if is_program(segment) && image.links(b"io_uring_queue_init") {
        verdict::note_ring_maker(named(segment.name), true)?;
    }
    let mut calls = Calls { text: Text::without_sites(segment)?, unpatchable: None };
    let (object, mut buffer) = (Object::of(image)?, Scratch::anonymous(WINDOW + 2 * MARGIN)?);
    let mut worst = None;
    for in_file in image.code(segment) {
        let mut findings = Findings::default();
        for start in (0..in_file.len()).step_by(WINDOW) {
            let (first, end) = (start.saturating_sub(MARGIN), in_file.len().min(start + WINDOW));
            let window = &mut buffer.bytes()[..in_file.len().min(end + MARGIN) - first];
            image.copy(in_file.start + first, window)?;
            let section = Section { window: (first, window), ..object.section(in_file.clone()) };
            arch::survey(&section, start..end, &mut findings)?;
        }
        if findings.makes_rings() {
            verdict::note_ring_maker(named(segment.name), false)?;
        }
        worst = worst.max(findings.unpatchable().map(|(effect, at)| (effect, in_file.start + at)));
        for site in findings.sites() {
            let bytes = image.bytes(in_file.start + site.at..in_file.start + site.end);
            calls.text.add(*site, in_file.start - segment.offset as usize, bytes)?;
        }
    }
    calls.unpatchable = worst.map(|(effect, offset)| (effect.into(), offset));
    Ok(calls)
}
