//! When a file's time of change proves that it still has its pages.
//!
//! Truncating a file, punching a hole in it and `MADV_REMOVE` each move that time, whichever process
//! does it. That is so only on some file systems, and only if the stamp is not too young.

use super::kind::OF_A_DEVICE;
use super::sys::{self, PathDescriptor, Time};
use crate::terms::{Uncached, UncachedReason};
use monitor_core::internal::{Mapping, for_each_descriptor, kernel_version};
use std::ops::ControlFlow::{Break, Continue};

macro_rules! unless_vouched_for {
    ($reason:ident, $cause:literal) => {
        UncachedReason::$reason.because(concat!(
            $cause,
            "; `trust_files=on` caches it, if no process truncates it or discards its pages"
        ))
    };
}

const NO_DESCRIPTOR: Uncached = unless_vouched_for!(
    Unwatchable,
    "the memory is shared or has a file, and no path or descriptor leads to it to check it by"
);
const NO_STAMPS: Uncached = unless_vouched_for!(
    Unwatchable,
    "the memory has a file on a file system whose times do not show every change"
);
pub(super) const TOO_MANY: Uncached = unless_vouched_for!(
    Unwatchable,
    "the memory has a file, and the cache may hold no more descriptors to check files by"
);
pub(super) const TOO_YOUNG: Uncached = unless_vouched_for!(
    Raced,
    "the memory's file has only just changed, so its time would not show another change"
);

/// The values of `f_type` in `linux/magic.h`. hugetlbfs is not among them, because it punches
/// holes without a stamp, and neither is any file system that another machine can write to.
const TMPFS: u32 = 0x0102_1994;
const EXT4: u32 = 0xef53;
const XFS: u32 = 0x5846_5342;
const BTRFS: u32 = 0x9123_683e;
const OVERLAY: u32 = 0x794c_7630;

/// Whether a refusal holds for as long as the mapping does.
pub(super) fn is_lasting(why: Uncached) -> bool {
    [OF_A_DEVICE, NO_DESCRIPTOR, NO_STAMPS].contains(&why)
}

/// How a file system stamps its changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stamps {
    /// With the time of the clock's last tick, so two changes can get the same stamp.
    ByTick,
    /// Once a stamp has been read, the next change gets a later one. That came with Linux 6.13.
    Distinct,
}

impl Stamps {
    /// Whether any change after `stamp` was read gets another. The clock read `before` that.
    pub(super) fn is_final(self, stamp: Time, before: Time) -> bool {
        const SECOND: Time = 1_000_000_000;
        // Some formats have room for whole seconds only.
        if stamp % SECOND == 0 {
            stamp + SECOND <= before
        } else {
            self == Self::Distinct || stamp < before
        }
    }
}

/// Opens the mapped file, if its stamps can prove anything.
pub(super) fn open(mapping: &Mapping<'_>) -> Result<(PathDescriptor, Stamps), Uncached> {
    let file = find(mapping)?.ok_or(NO_DESCRIPTOR)?;
    match file.file_system() {
        _ if !file.leaves_room_for_others() => Err(TOO_MANY),
        Some(TMPFS | EXT4 | XFS | BTRFS) if kernel_version() >= Some((6, 13)) => {
            Ok((file, Stamps::Distinct))
        }
        Some(TMPFS | EXT4 | XFS | BTRFS | OVERLAY) => Ok((file, Stamps::ByTick)),
        _ => Err(NO_STAMPS),
    }
}

/// Takes the user's word for a file. That word does not extend to a device.
pub(super) fn vouch_for(mapping: &Mapping<'_>) -> Result<(), Uncached> {
    if find(mapping).err() == Some(OF_A_DEVICE) { Err(OF_A_DEVICE) } else { Ok(()) }
}

/// Opens the mapped file, if anything leads to it. It is an error if that is a device.
fn find(mapping: &Mapping<'_>) -> Result<Option<PathDescriptor>, Uncached> {
    let mut is_short = false;
    let mut open = |path: std::fmt::Arguments<'_>, rest: &[u8]| {
        let opened = PathDescriptor::open(path, rest);
        opened.inspect_err(|error| is_short |= sys::is_shortage(error)).ok()
    };
    // The mappings list btrfs's and overlayfs's files with another device than `fstat` does.
    let is_it = |file: &PathDescriptor| {
        let (device, inode) = file.identity();
        inode == mapping.inode
            && (device == mapping.device || matches!(file.file_system(), Some(BTRFS | OVERLAY)))
    };
    let (start, end) = (mapping.range.start(), mapping.range.end());
    // This link leads to any mapping's file, but only the privileged may follow it.
    let mut found = open(format_args!("/proc/self/map_files/{start:x}-{end:x}"), b"").filter(is_it);
    if found.is_none() {
        found = open(format_args!(""), mapping.name).filter(is_it);
    }
    if found.is_none() {
        _ = for_each_descriptor(|fd, name| {
            // Either name may have been cut short.
            if name.iter().zip(mapping.name).all(|(a, b)| a == b) {
                found = open(format_args!("/proc/thread-self/fd/{fd}"), b"").filter(is_it);
            }
            if found.is_some() { Break(()) } else { Continue(()) }
        });
    }
    let is_under = |folder: &[u8]| mapping.name.starts_with(folder);
    let is_memory = [&b"/dev/shm/"[..], b"/dev/hugepages", b"/dev/zero"].into_iter().any(is_under);
    match found {
        Some(file) if !file.is_regular() => Err(OF_A_DEVICE),
        None if is_under(b"/dev/") && !is_memory => Err(OF_A_DEVICE),
        None if is_short => Err(TOO_MANY),
        found => Ok(found),
    }
}
