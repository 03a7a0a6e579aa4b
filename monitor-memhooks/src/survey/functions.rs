//! Where an object's functions lie, as its unwind table says.

use super::image::Image;
use crate::arch::findings::Function;
use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use mrcache_process::heap::{self, NoMemory};
use object::LittleEndian as Le;
use object::elf::{self, ProgramHeader64};
use object::read::elf::ProgramHeader;
use std::ops::Range;

type Entry<'a> = gimli::FrameDescriptionEntry<gimli::EndianSlice<'a, LittleEndian>>;

/// A function's address and length, and whether it has landing pads.
type Extent = (u64, u64, bool);

fn extent(entry: &Entry<'_>) -> Extent {
    (entry.initial_address(), entry.len(), entry.lsda().is_some())
}

pub(super) struct Functions<'a> {
    image: &'a Image<'a>,
    /// The linker's index to the table. A static program may have none.
    index: Option<&'a ProgramHeader64<Le>>,
    /// Without that index, every function, sorted.
    listed: Vec<Extent>,
}

impl<'a> Functions<'a> {
    pub(super) fn of(image: &'a Image<'a>) -> Result<Self, NoMemory> {
        let index = image.program_headers(elf::PT_GNU_EH_FRAME).next();
        let mut listed = Vec::new();
        if index.is_none()
            && let Some((addr, bytes)) = image.section(b".eh_frame")
        {
            let (bases, table) =
                (BaseAddresses::default().set_eh_frame(addr), EhFrame::new(bytes, LittleEndian));
            let mut entries = table.entries(&bases);
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(entry) = entry
                    && let Ok(entry) = entry.parse(EhFrame::cie_from_offset)
                {
                    heap::push(&mut listed, extent(&entry))?;
                }
            }
            listed.sort_unstable();
        }
        Ok(Self { image, index, listed })
    }

    /// The function around an offset in `section`, which is a stretch of the file. The result is
    /// relative to the section as well, and lies inside it.
    pub(super) fn around(&self, section: &Range<usize>, offset: usize) -> Option<Function> {
        let addr = self.image.address_of(section.clone().nth(offset)?)?;
        let (first, len, has_landing_pads) = match self.index {
            Some(index) => self.look_up(index, addr)?,
            None => *self.listed[..self.listed.partition_point(|it| it.0 <= addr)].last()?,
        };
        let start = offset.checked_sub(addr.checked_sub(first)? as usize)?;
        let end = start
            .checked_add(len as usize)
            .filter(|end| (offset + 1..=section.len()).contains(end))?;
        Some(Function { code: start..end, has_landing_pads })
    }

    fn look_up(&self, index: &ProgramHeader64<Le>, addr: u64) -> Option<Extent> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.p_vaddr(Le));
        let index = EhFrameHdr::new(index.data(Le, self.image).ok()?, LittleEndian);
        let index = index.parse(&bases, 8).ok()?;
        let table = index.eh_frame_ptr().direct().ok()?;
        let (bases, table) = (
            bases.set_eh_frame(table),
            EhFrame::new(self.image.bytes(self.image.loaded_from(table)?), LittleEndian),
        );
        let entry = index.table()?.fde_for_address(&table, &bases, addr, EhFrame::cie_from_offset);
        entry.ok().as_ref().map(extent)
    }
}
