//! A loaded object as its file has it: which of its bytes are code, and what it imports.

use super::functions::Functions;
use crate::patch::text::is_shortage;
use crate::sys::file::File;
use crate::sys::kernel;
use crate::sys::scratch::{Scratch, View};
use mrcache_process::Mapping;
use mrcache_process::heap::NoMemory;
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use std::io;
use std::ops::Range;

/// The bytes of an object, each at its offset in the file.
pub(super) struct Image(View);

impl Image {
    /// The object that `segment` belongs to. Its file is the better source, because no patcher or
    /// debugger has been there and it lists the sections. If that is gone, the loaded parts serve.
    pub(super) fn of(segment: &Mapping<'_>, mappings: &[Mapping<'_>]) -> io::Result<Self> {
        match File::open(segment.name).and_then(|file| Self::map(&file, segment)) {
            Err(error) if !is_shortage(&error) => Self::copy(segment, mappings),
            other => other,
        }
    }

    fn map(file: &File, segment: &Mapping<'_>) -> io::Result<Self> {
        let status = file.status()?;
        if status.st_ino != segment.inode || status.st_mode & libc::S_IFMT != libc::S_IFREG {
            return Err(io::ErrorKind::NotFound.into());
        }
        Scratch::view(file, status.st_size as usize).map(Self)
    }

    fn copy(segment: &Mapping<'_>, mappings: &[Mapping<'_>]) -> io::Result<Self> {
        let is_part = |it: &&Mapping<'_>| {
            (it.device, it.inode) == (segment.device, segment.inode)
                && it.readable
                && (it.executable || !it.writable)
        };
        let parts = || mappings.iter().filter(is_part);
        let place = |it: &Mapping<'_>| it.offset as usize..it.offset as usize + it.range.len();
        let mut copy = Scratch::anonymous(parts().map(|it| place(it).end).max().unwrap_or(0))?;
        for part in parts() {
            // A mapping may reach beyond the end of its file, where there is nothing to copy.
            match kernel::read_memory(part.range.start(), &mut copy.bytes()[place(part)]) {
                Err(errno) if errno != libc::EFAULT => {
                    return Err(io::Error::from_raw_os_error(errno));
                }
                _ => {}
            }
        }
        Ok(Self(copy.into_view()))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    fn header(&self) -> Option<&FileHeader64<Le>> {
        FileHeader64::parse(self.bytes()).ok()
    }

    fn program_headers(&self) -> &[ProgramHeader64<Le>] {
        self.header().and_then(|it| it.program_headers(Le, self.bytes()).ok()).unwrap_or_default()
    }

    /// The stretches of the file that hold code, as far as it tells. Older linkers put constants in
    /// the executable segment too, and only the list of sections keeps those apart.
    pub(super) fn code(&self) -> impl Iterator<Item = Range<usize>> {
        let headers = self.header().and_then(|it| it.section_headers(Le, self.bytes()).ok());
        let sections = headers.unwrap_or_default().iter();
        let sections = sections.filter(|it| it.sh_flags(Le).contains(elf::SHF_EXECINSTR));
        let sections = sections.filter_map(|it| it.file_range(Le));
        let everything = sections.clone().next().is_none().then_some((0, u64::MAX));
        let clip = |offset: u64| self.bytes().len().min(offset as usize);
        sections.chain(everything).map(move |(at, len)| clip(at)..clip(at.saturating_add(len)))
    }

    /// Whether the object takes a function whose name has this `prefix` from another one.
    pub(super) fn imports(&self, prefix: &[u8]) -> bool {
        let sections = self.header().and_then(|it| it.sections(Le, self.bytes()).ok());
        let symbols = sections.and_then(|it| it.symbols(Le, self.bytes(), elf::SHT_DYNSYM).ok());
        symbols.is_some_and(|symbols| {
            let wanted = symbols.iter().filter(|symbol| symbol.is_undefined(Le));
            wanted.flat_map(|it| symbols.symbol_name(Le, it)).any(|name| name.starts_with(prefix))
        })
    }

    /// The object's unwind table.
    pub(super) fn functions(&self) -> Result<Functions<'_>, NoMemory> {
        Functions::of(self.bytes(), self.program_headers(), self.section(b".eh_frame"))
    }

    /// The address and the bytes of the section with this name.
    fn section(&self, name: &[u8]) -> Option<(u64, &[u8])> {
        let (_, section) =
            self.header()?.sections(Le, self.bytes()).ok()?.section_by_name(Le, name)?;
        Some((section.sh_addr(Le), section.data(Le, self.bytes()).ok()?))
    }
}
