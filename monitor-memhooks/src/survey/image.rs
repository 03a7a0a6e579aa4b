//! A loaded object as its file has it: which of its bytes are code, and what it imports.
//!
//! The parts that are needed are copied. A mapping of the file would kill the process if the file
//! were cut short meanwhile.

use crate::sys::file::File;
use crate::sys::kernel;
use crate::sys::scratch::Scratch;
use mrcache_process::{Mapping, heap};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::ReadRef;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};
use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;

/// Reads are rounded out to this.
const BLOCK: usize = 16 << 10;

/// Where an object's bytes come from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    /// No patcher or debugger has been there, and it lists the sections.
    File(&'a File),
    /// The file is gone, so its loaded parts serve. They are among these mappings, and map the same
    /// file as this one. Without that there is nothing to read.
    Memory(&'a [Mapping<'a>], Option<Mapping<'a>>),
}

/// The bytes of an object, by their offsets in its file.
pub(super) struct Image<'a> {
    source: Source<'a>,
    len: usize,
    /// What has been read, with its offset. None of it is changed or freed before the image is.
    parts: RefCell<Vec<(usize, Scratch)>>,
    /// Why some bytes are missing, which makes any conclusion void.
    error: Cell<Option<io::Error>>,
}

/// The address of each part of a `file` that is loaded as code or constants, and its offsets.
fn loaded<'a>(
    mappings: &'a [Mapping<'_>],
    file: Option<Mapping<'a>>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    // A large writable part is an arena for generated code, and reading it would make it resident.
    let parts = mappings.iter().filter(move |it| {
        file.is_some_and(|file| (file.device, file.inode) == (it.device, it.inode))
            && it.readable
            && (!it.writable || it.executable && it.range.len() <= super::AT_ONCE)
    });
    parts.map(|it| (it.range.start(), it.offset as usize..it.offset as usize + it.range.len()))
}

impl<'a> Image<'a> {
    pub(super) fn new(source: Source<'a>) -> io::Result<Self> {
        let len = match source {
            Source::File(file) => file.status()?.st_size as usize,
            Source::Memory(all, file) => loaded(all, file).map(|it| it.1.end).max().unwrap_or(0),
        };
        Ok(Self { source, len, parts: RefCell::default(), error: Cell::new(None) })
    }

    /// Fails if any read has.
    pub(super) fn check(&self) -> io::Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Copies the bytes from `offset` on. Those that the object never had stay as they are.
    pub(super) fn copy(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let (mappings, file) = match self.source {
            Source::File(file) => {
                let is_whole = file.read_at(offset as u64, into)?
                    >= into.len().min(self.len.saturating_sub(offset));
                return if is_whole { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) };
            }
            Source::Memory(mappings, file) => (mappings, file),
        };
        for (addr, part) in loaded(mappings, file) {
            let (start, end) = (part.start.max(offset), part.end.min(offset + into.len()));
            if start < end {
                // A mapping may reach beyond the end of its file, where there is nothing to copy.
                match kernel::read_memory(
                    addr + start - part.start,
                    &mut into[start - offset..end - offset],
                ) {
                    Ok(_) | Err(libc::EFAULT) => {}
                    Err(errno) => return Err(io::Error::from_raw_os_error(errno)),
                }
            }
        }
        Ok(())
    }

    /// The bytes at these offsets, as far as the file reaches. After an error there are none.
    pub(super) fn bytes(&self, offsets: Range<usize>) -> &[u8] {
        let offsets = offsets.start..offsets.end.min(self.len);
        match (!offsets.is_empty()).then(|| self.fetch(&offsets)) {
            // SAFETY: they lie in one of the parts.
            Some(Ok(addr)) => unsafe { std::slice::from_raw_parts(addr as _, offsets.len()) },
            outcome => {
                outcome.and_then(Result::err).into_iter().for_each(|it| self.error.set(Some(it)));
                &[]
            }
        }
    }

    /// The address of a copy of these bytes.
    fn fetch(&self, offsets: &Range<usize>) -> io::Result<usize> {
        let find = |(start, copy): &(usize, Scratch)| {
            (*start <= offsets.start && offsets.end <= start + copy.range().len())
                .then(|| copy.range().start() + offsets.start - start)
        };
        let mut parts = self.parts.borrow_mut();
        if let Some(addr) = parts.iter().find_map(find) {
            return Ok(addr);
        }
        let start = offsets.start / BLOCK * BLOCK;
        let mut copy = Scratch::anonymous(offsets.end.next_multiple_of(BLOCK) - start)?;
        self.copy(start, copy.bytes())?;
        let addr = copy.range().start() + offsets.start - start;
        heap::push(&mut parts, (start, copy))?;
        Ok(addr)
    }

    fn header(&self) -> Option<&FileHeader64<Le>> {
        FileHeader64::parse(self).ok()
    }

    pub(super) fn program_headers(
        &self,
        kind: elf::ProgramType,
    ) -> impl Iterator<Item = &ProgramHeader64<Le>> + Clone {
        let all = self.header().and_then(|it| it.program_headers(Le, self).ok());
        all.unwrap_or_default().iter().filter(move |it| it.p_type(Le) == kind)
    }

    /// The address that the file gives to the byte at `offset`.
    pub(super) fn address_of(&self, offset: usize) -> Option<u64> {
        self.program_headers(elf::PT_LOAD).find_map(|load| {
            let skip = (offset as u64).checked_sub(load.p_offset(Le))?;
            load.p_vaddr(Le).checked_add(skip).filter(|_| skip < load.p_filesz(Le))
        })
    }

    /// The offsets of what is loaded from such an address to the end of its segment.
    pub(super) fn loaded_from(&self, addr: u64) -> Option<Range<usize>> {
        self.program_headers(elf::PT_LOAD).find_map(|load| {
            let (start, len) = load.file_range(Le);
            let skip = addr.checked_sub(load.p_vaddr(Le)).filter(|skip| *skip < len)?;
            Some(start.checked_add(skip)? as usize..start.checked_add(len)? as usize)
        })
    }

    /// The stretches of the file that hold code and lie in `segment`, as far as the file tells.
    /// Older linkers put constants in the executable segment too, and only the list of sections
    /// keeps those apart.
    pub(super) fn code(&self, segment: &Mapping<'_>) -> impl Iterator<Item = Range<usize>> + Clone {
        let headers = self.header().and_then(|it| it.section_headers(Le, self).ok());
        let sections = headers.unwrap_or_default().iter();
        let sections = sections.filter(|it| it.sh_flags(Le).contains(elf::SHF_EXECINSTR));
        let sections = sections.filter_map(|it| it.file_range(Le));
        let has_sections = sections.clone().next().is_some();
        let loads = self.program_headers(elf::PT_LOAD);
        let loads = loads.filter(move |it| !has_sections && it.p_flags(Le).contains(elf::PF_X));
        let listed = sections.chain(loads.map(|it| it.file_range(Le)));
        let everything = listed.clone().next().is_none().then_some((0, u64::MAX));
        let first = segment.offset as usize;
        let last = self.len.min(first + segment.range.len());
        let clip = move |(at, len): (u64, u64)| {
            first.max(at as usize)..last.min(at.saturating_add(len) as usize)
        };
        listed.chain(everything).map(clip).filter(|it| !it.is_empty())
    }

    /// Whether the object takes from another one, or offers, a symbol whose name has this `prefix`.
    pub(super) fn links(&self, prefix: &[u8]) -> bool {
        let names = self.section(b".dynstr").map(|(_, bytes)| bytes).unwrap_or_default();
        memchr::memmem::find_iter(names, prefix).any(|at| names[..at].ends_with(&[0]))
    }

    /// Whether the loader will write addresses into the code.
    pub(super) fn has_text_relocations(&self) -> bool {
        let tables = self.program_headers(elf::PT_DYNAMIC);
        tables.filter_map(|it| it.dynamic(Le, self).ok()?).flatten().any(|it| {
            it.d_tag(Le) == elf::DT_TEXTREL
                || it.d_tag(Le) == elf::DT_FLAGS && it.d_val(Le) & elf::DF_TEXTREL.0 != 0
        })
    }

    pub(super) fn section_header(&self, name: &[u8]) -> Option<&SectionHeader64<Le>> {
        Some(self.header()?.sections(Le, self).ok()?.section_by_name(Le, name)?.1)
    }

    /// The address and the bytes of the section with this name.
    pub(super) fn section(&self, name: &[u8]) -> Option<(u64, &[u8])> {
        let section = self.section_header(name)?;
        Some((section.sh_addr(Le), section.data(Le, self).ok()?))
    }
}

impl<'a> ReadRef<'a> for &'a Image<'_> {
    fn len(self) -> Result<u64, ()> {
        Ok(self.len as u64)
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        let end = offset.checked_add(size).filter(|&end| end <= self.len as u64).ok_or(())?;
        Some(self.bytes(offset as usize..end as usize))
            .filter(|it| it.len() as u64 == size)
            .ok_or(())
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        let bytes = self.bytes(range.start as usize..range.end as usize);
        memchr::memchr(delimiter, bytes).map(|len| &bytes[..len]).ok_or(())
    }
}
