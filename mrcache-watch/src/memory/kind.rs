//! Telling the kinds of mapping apart by what the kernel lists about them.

use super::loaded::is_part_of_loaded_object;
use crate::{Uncached, UncachedReason};
use monitor_core::Backing;
use monitor_files::{is_of_a_device, is_private_and_anonymous};
use mrcache_process::Mapping;

pub(super) const OF_A_DEVICE: Uncached = UncachedReason::NoMonitor.because(
    "the memory is a device's, and no monitor claims it; GPU memory needs the cargo feature \
     `cuda` or `hip`, and must not be stated to be the host's",
);
pub(super) const RESERVED: Uncached = UncachedReason::NoMonitor.because(
    "the processor has no access to the memory, as with a device's, and no monitor claims it; \
     GPU memory needs the cargo feature `cuda` or `hip`, and must not be stated to be the host's",
);

/// What it takes to see every loss of some memory's pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Nothing but events, because its pages change only through calls that name their addresses.
    Plain,
    /// A second mapping. It is all in one shared mapping, which is the quickest to map again.
    Shared,
    /// A second mapping, of several shared mappings.
    SeveralShared,
    /// A second mapping, of a private mapping of a file, or of mappings of several kinds.
    File,
}

/// What is behind a mapping. Unless it `is_wanted`, no trouble is taken to find it anonymous.
///
/// The data of the program and its libraries counts as anonymous. Cutting such a file short would
/// take the code away too, and a static array often starts in the last page that comes from it.
pub(super) fn backing(mapping: &Mapping<'_>, is_wanted: bool) -> Backing {
    let is_loaded = || is_wanted && !mapping.shared && is_part_of_loaded_object(mapping);
    if !is_private_and_anonymous(mapping) && !is_loaded() {
        Backing::Other
    } else if mapping.readable || mapping.writable {
        Backing::Anonymous
    } else {
        Backing::Reserved
    }
}

pub(super) fn of(mapping: &Mapping<'_>, backing: Backing) -> Result<Kind, Uncached> {
    match backing {
        Backing::Anonymous => Ok(Kind::Plain),
        _ if !mapping.readable && !mapping.writable => Err(RESERVED),
        _ if is_of_a_device(mapping) => Err(OF_A_DEVICE),
        _ if mapping.shared => Ok(Kind::Shared),
        _ => Ok(Kind::File),
    }
}
