//! Asking the kernel which pages are present, through the process's one descriptor of its `pagemap`.
//!
//! The program may close that descriptor, and another file may take its number. Such a file rejects
//! the scan, or yields what no page table holds, so pages count as absent until `open` mends it.

use crate::Obstacle;
use crate::area::Words;
use crate::sys;
use monitor_core::{AddrRange, page_size};
use mrcache_process::gate::{ForkStage, on_fork};
use mrcache_process::{RawFile, Turns, generation, is_generation, status_of};
use std::io;
use std::os::fd::RawFd;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
/// The device and the inode of the file that it was opened on.
static IDENTITY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
/// The process that opened it. In a forked child it still shows the parent's pages.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static CAN_SCAN: AtomicBool = AtomicBool::new(false);

/// Makes sure that the descriptor is open, and is this process's.
pub(crate) fn open() -> Result<(), Obstacle> {
    static OPENING: Turns = Turns::new();
    let is_open = || GENERATION.load(Acquire) == generation() && ours().is_some();
    if !is_open() {
        OPENING.take(|| if is_open() { Ok(()) } else { reopen() }).map_err(|_| Obstacle::NoProc)?;
    }
    Ok(())
}

/// The descriptor, if its number still stands for the file that we opened.
fn ours() -> Option<RawFd> {
    let fd = DESCRIPTOR.load(Acquire);
    let status = status_of(fd).ok()?;
    ([status.st_dev, status.st_ino] == IDENTITY.each_ref().map(|it| it.load(Relaxed))).then_some(fd)
}

fn close() {
    #[expect(unsafe_code)]
    // SAFETY: the number still stands for the file that we have kept open.
    drop(ours().map(|fd| unsafe { RawFile::kept(fd) }));
    DESCRIPTOR.store(-1, Release);
}

/// A fork that skips the handlers leaves this to the child's first second mapping.
fn close_in_child(stage: ForkStage) {
    if matches!(stage, ForkStage::InChild) && !is_generation(GENERATION.load(Acquire)) {
        close();
    }
}

#[cold]
fn reopen() -> io::Result<()> {
    close();
    on_fork(close_in_child)?;
    // `/proc/self` is empty once the main thread has ended.
    let file = RawFile::open_with(c"/proc/thread-self/pagemap", libc::O_RDONLY)?;
    let status = status_of(file.descriptor())?;
    IDENTITY[0].store(status.st_dev, Relaxed);
    IDENTITY[1].store(status.st_ino, Relaxed);
    let any_page = AddrRange::saturating(&raw const DESCRIPTOR as usize, 1).to_pages();
    CAN_SCAN.store(sys::scan_finds_all(file.descriptor(), any_page).is_ok(), Relaxed);
    DESCRIPTOR.store(file.keep()?, Release);
    GENERATION.store(generation(), Release);
    Ok(())
}

/// Whether all of `pages` is in the page table. [`open`] has been called in this process.
#[inline]
pub(crate) fn is_present(pages: AddrRange) -> bool {
    let fd = DESCRIPTOR.load(Acquire);
    if CAN_SCAN.load(Relaxed) {
        match sys::scan_finds_all(fd, pages) {
            Ok(is_present) => return is_present,
            // A seccomp filter may have come since. Otherwise the descriptor is lost.
            Err(_) if ours().is_none() => return false,
            Err(_) => CAN_SCAN.store(false, Relaxed),
        }
    }
    reading_finds_all(fd, pages)
}

/// The way before Linux 6.7 reads a word for each page.
#[inline(never)]
fn reading_finds_all(fd: RawFd, pages: AddrRange) -> bool {
    const ON_STACK: usize = 128;
    /// With pages of 4 KiB, one call then covers 1 GiB.
    const IN_BUFFER: usize = 1 << 18;
    /// Nobody waits for one. A thread that finds all in use makes more calls instead.
    static BUFFERS: [Mutex<Option<Words>>; 8] = [const { Mutex::new(None) }; _];

    if pages.len() > ON_STACK * page_size()
        && let Some(mut buffer) = BUFFERS.iter().find_map(|it| it.try_lock().ok())
    {
        *buffer = buffer.take().or_else(|| Words::new(IN_BUFFER).ok());
        if let Some(words) = &mut *buffer {
            return read_through(fd, pages, words.get());
        }
    }
    read_through(fd, pages, &mut [0; ON_STACK])
}

fn read_through(fd: RawFd, pages: AddrRange, buffer: &mut [u64]) -> bool {
    const PRESENT: u64 = 1 << 63;
    /// A present page is neither swapped nor a guard, and bits 59 and 60 are always clear.
    const TELLING: u64 = PRESENT | 1 << 62 | 0b111 << 58;
    let (first, end, most) = (pages.start() / page_size(), pages.end() / page_size(), buffer.len());
    (first..end).step_by(most).all(|from| {
        let words = &mut buffer[..most.min(end - from)];
        sys::read_words(fd, from, words)
            && words.iter().fold(0, |wrong, word| wrong | (word ^ PRESENT)) & TELLING == 0
    })
}
