//! The code that has been mapped, and has yet to be searched for system calls. The hooks add to it
//! on the event path, where they only record.
//!
//! Such code may make calls that nobody hears. Most makes none, so no entry is retired for it here.
//! Instead a doubt keeps hits from trusting their entries until it has been read.

use crate::sys::kernel;
use monitor_core::AddrRange;
use monitor_core::support::Doubt;
use mrcache_process::Mapping;
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// One new mapping of code. The path lets it be read even after it has been unloaded.
#[derive(Clone, Copy)]
pub(crate) struct NewCode {
    range: AddrRange,
    offset: u64,
    inode: u64,
    version: Version,
    /// Whether the file had changed so recently that another change might get the same time.
    was_just_changed: bool,
    is_writable: bool,
    pub(crate) is_loaders: bool,
    path: [u8; 512],
    /// This is 0 if the path does not fit.
    path_len: usize,
}

/// A file's size, and its time of change.
type Version = (i64, (i64, i64));

fn version_of(status: &libc::stat) -> Version {
    (status.st_size, (status.st_ctime, status.st_ctime_nsec))
}

/// The time that a change to a file would get now.
fn file_time() -> (i64, i64) {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the structure is writable.
    _ = unsafe {
        kernel::call(
            libc::SYS_clock_gettime,
            [libc::CLOCK_REALTIME_COARSE as usize, &raw mut now as usize],
        )
    };
    (now.tv_sec, now.tv_nsec)
}

impl NewCode {
    /// Describes what an `mmap` has made of `fd`, unless that is no ordinary file.
    pub(super) fn of(
        fd: usize,
        offset: u64,
        range: AddrRange,
        is_writable: bool,
        is_loaders: bool,
    ) -> Option<Self> {
        let (inode, version) = match kernel::status_of(fd) {
            Some(status) if status.st_mode & libc::S_IFMT != libc::S_IFREG => return None,
            status => status.map(|it| (it.st_ino, version_of(&it))).unwrap_or_default(),
        };
        let was_just_changed = version.1 >= file_time();
        let mut path = [0; _];
        let path_len = kernel::path_of(fd as u32, &mut path).map_or(0, <[u8]>::len);
        Some(Self {
            range,
            offset,
            inode,
            version,
            was_just_changed,
            is_writable,
            is_loaders,
            path,
            path_len,
        })
    }

    /// Whether `status` is of the file that was mapped, and that may hold other bytes by now.
    pub(crate) fn may_differ_from(&self, status: &libc::stat) -> bool {
        status.st_ino == self.inode && (self.was_just_changed || version_of(status) != self.version)
    }

    pub(crate) fn segment(&self) -> Mapping<'_> {
        Mapping {
            range: self.range,
            readable: true,
            writable: self.is_writable,
            executable: true,
            shared: false,
            offset: self.offset,
            device: 0,
            inode: self.inode,
            name: self.path.get(..self.path_len).unwrap_or_default(),
        }
    }
}

struct Places([UnsafeCell<NewCode>; u64::BITS as usize]);

// SAFETY: a place is written by the thread that has set its bit in `TAKEN`, until that sets it in
// `FILLED`. From then on it is only read, until the one reader clears both.
unsafe impl Sync for Places {}

// SAFETY: zeroes make an empty range and an empty path.
static PLACES: Places = unsafe { std::mem::zeroed() };
static TAKEN: AtomicU64 = AtomicU64::new(0);
static FILLED: AtomicU64 = AtomicU64::new(0);

/// How often all the code in the process has had to be read, and up to which of those times it has been.
static ALL_WANTED: AtomicU64 = AtomicU64::new(1);
static ALL_READ: AtomicU64 = AtomicU64::new(0);
pub(crate) static DOUBT: Doubt = Doubt::new();

pub(super) fn add(code: &NewCode) {
    let take = |taken: u64| taken.checked_add(1).map(|next| taken | next);
    let Ok(taken) = TAKEN.fetch_update(SeqCst, SeqCst, take) else { return add_all() };
    let index = taken.trailing_ones() % u64::BITS;
    // SAFETY: the place is ours.
    unsafe { PLACES.0[index as usize].get().write(*code) };
    FILLED.fetch_or(1 << index, SeqCst);
    DOUBT.raise();
}

/// Makes all code count as unread, because some may have come unrecorded.
pub(crate) fn add_all() {
    ALL_WANTED.fetch_add(1, SeqCst);
    DOUBT.raise();
}

#[inline]
pub(crate) fn is_empty() -> bool {
    FILLED.load(SeqCst) == 0 && ALL_READ.load(SeqCst) == ALL_WANTED.load(SeqCst)
}

/// Has all code read, if that is wanted. `read` learns whether code may have come and gone
/// unrecorded, and says whether it has finished.
pub(crate) fn take_all<E>(read: impl FnOnce(bool) -> Result<bool, E>) -> Result<(), E> {
    let wanted = ALL_WANTED.load(SeqCst);
    if ALL_READ.load(SeqCst) < wanted && read(wanted > 1)? {
        ALL_READ.fetch_max(wanted, SeqCst);
    }
    Ok(())
}

/// Has each new mapping read. It stays listed until then, so a forked child loses none.
///
/// # Safety
///
/// No other thread is calling this.
pub(crate) unsafe fn take_each<E>(
    mut read: impl FnMut(&NewCode) -> Result<(), E>,
) -> Result<(), E> {
    while let index @ ..u64::BITS = FILLED.load(SeqCst).trailing_zeros() {
        // SAFETY: the place is filled, and only this thread can free it.
        read(unsafe { &*PLACES.0[index as usize].get() })?;
        FILLED.fetch_and(!(1 << index), SeqCst);
        TAKEN.fetch_and(!(1 << index), SeqCst);
    }
    Ok(())
}
