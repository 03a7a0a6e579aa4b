//! Telling the kinds of mapping apart by what the kernel lists about them.

use super::sys::is_part_of_loaded_object;
use crate::{Uncached, UncachedReason};
use monitor_core::Backing;
use mrcache_process::Mapping;

pub(super) const OF_A_DEVICE: Uncached = UncachedReason::NoMonitor.because(
    "the memory is a device's, and no monitor claims it; GPU memory needs the cargo feature \
     `cuda` or `hip`, and must not be stated to be the host's",
);
const RESERVED: Uncached = UncachedReason::NoMonitor.because(
    "the processor has no access to the memory, as with a device's, and no monitor claims it; \
     GPU memory needs the cargo feature `cuda` or `hip`, and must not be stated to be the host's",
);

/// A file, as the list of mappings names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileId {
    pub(super) device: u64,
    pub(super) inode: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// Its pages change only through calls that name their addresses.
    Plain,
    /// A file, or shared memory, which the kernel keeps as one.
    File(FileId),
    Refused(Uncached),
}

/// What is behind a mapping. Unless it `is_wanted`, no trouble is taken to find it anonymous.
///
/// The data of the program and its libraries counts as anonymous. Cutting such a file short would
/// take the code away too, and a static array often starts in the last page that comes from it.
pub(super) fn backing(mapping: &Mapping<'_>, is_wanted: bool) -> Backing {
    let has_no_file = mapping.inode == 0 && !mapping.name.starts_with(b"/")
        || matches!(mapping.name, b"/dev/zero" | b"/anon_hugepage (deleted)");
    if mapping.shared || !(has_no_file || is_wanted && is_part_of_loaded_object(mapping)) {
        Backing::Other
    } else if mapping.readable || mapping.writable {
        Backing::Anonymous
    } else {
        Backing::Reserved
    }
}

pub(super) fn of(mapping: &Mapping<'_>, backing: Backing) -> Kind {
    // Drivers' own files, such as `anon_inode:[...]`, have no path. Only a dma-buf pretends to.
    let has_path = mapping.name.starts_with(b"/") && !mapping.name.starts_with(b"/dmabuf:");
    let is_named_shared_memory = mapping.name.starts_with(b"[anon_shmem:");
    match backing {
        Backing::Anonymous => Kind::Plain,
        _ if !mapping.readable && !mapping.writable => Kind::Refused(RESERVED),
        // A path that is too long is left out.
        _ if has_path || is_named_shared_memory || mapping.name.is_empty() => {
            Kind::File(FileId { device: mapping.device, inode: mapping.inode })
        }
        _ => Kind::Refused(OF_A_DEVICE),
    }
}
