//! When a file's time of change proves that it still has its pages.
//!
//! Truncating a file, punching a hole in it and `MADV_REMOVE` each move that time, whichever process
//! does it. That is so only on some file systems, and only if the stamp is not too young.

use super::kind::OF_A_DEVICE;
use super::sys::{self, PathDescriptor, Time};
use crate::{Uncached, UncachedReason};
use mrcache_process::{Mapping, for_each_descriptor, kernel_version};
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

const SECOND: Time = 1_000_000_000;

/// How a file system stamps its changes.
#[derive(Clone, Copy)]
pub(super) struct Stamps {
    /// Once a stamp has been read, the next change gets a later one. That came with Linux 6.13.
    /// Otherwise stamps are the time of the clock's last tick, so two changes can get the same.
    pub(super) are_distinct: bool,
    /// Small inodes of ext4 have room for whole seconds only, and nothing tells us their size.
    pub(super) may_be_seconds: bool,
}

impl Stamps {
    fn of(file_system: u32, linux: Option<(u32, u32)>) -> Option<Self> {
        matches!(file_system, TMPFS | EXT4 | XFS | BTRFS | OVERLAY).then_some(Self {
            are_distinct: file_system != OVERLAY && linux >= Some((6, 13)),
            may_be_seconds: matches!(file_system, EXT4 | OVERLAY),
        })
    }

    /// Whether any change after `stamp` was read gets another. The clock read `before` that.
    pub(super) fn is_final(self, stamp: Time, before: Time) -> bool {
        if self.may_be_seconds && stamp % SECOND == 0 {
            stamp + SECOND <= before
        } else {
            self.are_distinct || stamp < before
        }
    }
}

/// Opens the mapped file, if its stamps can prove anything.
pub(super) fn open(mapping: &Mapping<'_>) -> Result<(PathDescriptor, Stamps), Uncached> {
    let file = find(mapping)?.ok_or(NO_DESCRIPTOR)?;
    if !file.leaves_room_for_others() {
        return Err(TOO_MANY);
    }
    let stamps = file.file_system().and_then(|it| Stamps::of(it, kernel_version()));
    Ok((file, stamps.ok_or(NO_STAMPS)?))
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

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Time = 4_000_000;

    /// How long after a change with this stamp the file can be cached.
    fn wait(file_system: u32, linux: (u32, u32), stamp: Time) -> Time {
        let stamps = Stamps::of(file_system, Some(linux)).unwrap();
        (0..).map(|ticks| ticks * TICK).find(|wait| stamps.is_final(stamp, stamp + wait)).unwrap()
    }

    #[test]
    fn a_stamp_is_final_after_a_tick_or_at_once_where_stamps_are_distinct() {
        let waits = |linux| [TMPFS, XFS, BTRFS, EXT4, OVERLAY].map(|it| wait(it, linux, 7 * TICK));
        assert_eq!(waits((6, 12)), [TICK; 5]);
        assert_eq!(waits((6, 13)), [0, 0, 0, 0, TICK]);
    }

    /// With the HPET as the clock, one tick in 250 falls on a whole second.
    #[test]
    fn a_whole_second_is_waited_out_only_where_stamps_may_have_no_fraction() {
        let waits = |linux| [TMPFS, XFS, BTRFS, EXT4, OVERLAY].map(|it| wait(it, linux, SECOND));
        assert_eq!(waits((6, 12)), [TICK, TICK, TICK, SECOND, SECOND]);
        assert_eq!(waits((6, 13)), [0, 0, 0, SECOND, SECOND]);
    }
}
