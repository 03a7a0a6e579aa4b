//! Whether a private mapping of a file is a segment of the program or of a library. A request may
//! not take the dynamic loader's lock, so the loader is not asked.

use monitor_core::AddrRange;
use mrcache_process::{Mapping, for_each_mapping_of};

/// No library has more mappings from its code to its data.
const MOST_SEGMENTS: usize = 6;

/// A wrong `false` does no harm: the memory is then checked as any mapped file is.
pub(super) fn is_part_of_loaded_object(mapping: &Mapping<'_>) -> bool {
    is_part_of_program(mapping) || follows_its_code(mapping)
}

/// The kernel may leave gaps between the program's segments, but it says where their headers are.
#[expect(unsafe_code, reason = "it reads the program's headers")]
fn is_part_of_program(mapping: &Mapping<'_>) -> bool {
    // SAFETY: the auxiliary vector gives their address and number, and they stay mapped.
    let headers: &[libc::Elf64_Phdr] = unsafe {
        match (libc::getauxval(libc::AT_PHDR), libc::getauxval(libc::AT_PHNUM)) {
            (0, _) => return false,
            (addr, count) => std::slice::from_raw_parts(addr as _, count as usize),
        }
    };
    let of_type = |wanted| headers.iter().filter(move |header| header.p_type == wanted);
    let own = of_type(libc::PT_PHDR).next();
    let base = own.map_or(0, |own| (headers.as_ptr() as u64).wrapping_sub(own.p_vaddr));
    let origin = (mapping.range.start() as u64).wrapping_sub(mapping.offset);
    of_type(libc::PT_LOAD).any(|segment| {
        let start = base.wrapping_add(segment.p_vaddr);
        AddrRange::saturating(start as usize, segment.p_filesz as usize).overlaps(mapping.range)
            && start.wrapping_sub(segment.p_offset) == origin
    })
}

/// The loader maps a library without gaps, and its code comes before its data.
fn follows_its_code(mapping: &Mapping<'_>) -> bool {
    let is_code = |it: &Mapping<'_>| it.executable && !it.writable;
    let mut start =
        Some(mapping.range.start()).filter(|_| mapping.offset != 0 && !is_code(mapping));
    let mut has_code = false;
    for _ in 0..MOST_SEGMENTS {
        let Some(end) = start.take().filter(|_| !has_code) else { break };
        let below = AddrRange::saturating(end.saturating_sub(1), 1);
        _ = for_each_mapping_of(below, below, |it| {
            if !it.shared && (it.device, it.inode) == (mapping.device, mapping.inode) {
                (start, has_code) = (Some(it.range.start()), is_code(it));
            }
        });
    }
    has_code
}
