//! What the checks of mappings and files ask of the kernel and the dynamic loader. Nothing here
//! allocates or is a cancellation point.
#![allow(unsafe_code, reason = "it calls the kernel and the loader")]

use monitor_core::{AddrRange, Event, InlineSubscriber};
use mrcache_process::heap::NoMemory;
use mrcache_process::{Mapping, keeping_errno, status_of, without_forks};
use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{fmt, slice};

/// Nanoseconds since 1970.
pub(super) type Time = i64;

fn time(seconds: i64, nanoseconds: i64) -> Time {
    seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds)
}

/// The time of the last tick, with which files are stamped.
pub(super) fn last_tick() -> Time {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the structure is writable. After a failure every stamp counts as too young.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &mut now) };
    time(now.tv_sec, now.tv_nsec)
}

/// The device and the inode, as `fstat` gives them.
pub(super) type Identity = (u64, u64);

/// When the file behind `fd` last changed, unless the number now stands for another file.
pub(super) fn time_of_change(fd: RawFd, identity: Identity) -> Option<Time> {
    let status = status_of(fd).ok().filter(|it| (it.st_dev, it.st_ino) == identity)?;
    Some(time(status.st_ctime, status.st_ctime_nsec))
}

/// Whether the process has run out of memory or descriptors, which may pass.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// A descriptor that only names a file. Opening it has no effect on a device, and closing it does
/// not drop the locks that the program has on the file.
pub(super) struct PathDescriptor {
    fd: RawFd,
    identity: Identity,
    is_regular: bool,
}

impl PathDescriptor {
    /// Opens the path that consists of `start` and `rest`.
    pub(super) fn open(start: fmt::Arguments<'_>, rest: &[u8]) -> io::Result<Self> {
        let mut path = [0_u8; 576];
        let mut room = path.split_last_mut().map_or(&mut [][..], |(_, room)| room);
        room.write_fmt(start).and_then(|()| room.write_all(rest))?;
        let flags = libc::O_PATH | libc::O_CLOEXEC;
        // SAFETY: the path ends in a zero.
        let fd = unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        let mut file = Self { fd: fd as RawFd, identity: (0, 0), is_regular: false };
        let status = status_of(file.fd)?;
        file.identity = (status.st_dev, status.st_ino);
        file.is_regular = status.st_mode & libc::S_IFMT == libc::S_IFREG;
        Ok(file)
    }

    /// Takes back what [`into_raw`](Self::into_raw) gave, unless the program has closed it. The
    /// number is also not found by a thread that has a table of descriptors of its own.
    pub(super) fn from_raw(
        fd: RawFd,
        identity: Identity,
        claim: impl FnOnce() -> bool,
    ) -> Option<Self> {
        // SAFETY: the command takes no argument.
        let is_path = || unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_PATH != 0;
        let is_ours = time_of_change(fd, identity).is_some() && is_path();
        (is_ours && claim()).then(|| Self { fd, identity, is_regular: true })
    }

    pub(super) fn into_raw(self) -> RawFd {
        std::mem::ManuallyDrop::new(self).fd
    }

    pub(super) fn identity(&self) -> Identity {
        self.identity
    }

    pub(super) fn is_regular(&self) -> bool {
        self.is_regular
    }

    /// The magic number of its file system.
    pub(super) fn file_system(&self) -> Option<u32> {
        let mut status = MaybeUninit::<libc::statfs>::uninit();
        // SAFETY: the call fills the structure when it succeeds.
        unsafe {
            (libc::fstatfs(self.fd, status.as_mut_ptr()) == 0)
                .then(|| status.assume_init().f_type as u32)
        }
    }

    /// Whether at least half of the process's descriptors may still be free.
    pub(super) fn leaves_room_for_others(&self) -> bool {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the structure is writable.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
        (self.fd as libc::rlim_t) < limit.rlim_cur / 2
    }
}

impl Drop for PathDescriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.fd) };
    }
}

/// What hears events by doing no more than atomics, `fstat`, `fcntl` and `close` can.
pub(super) trait Hears: Send + Sync + 'static {
    fn is_listening(&self) -> bool;
    fn hear(&self, event: Event);
}

pub(super) struct Ear<T>(pub(super) Arc<T>);

// SAFETY: none of that allocates, locks or changes a mapping, and `errno` is put back.
unsafe impl<T: Hears> InlineSubscriber for Ear<T> {
    #[inline]
    fn on_event(&self, event: Event) {
        if self.0.is_listening() {
            keeping_errno(|| self.0.hear(event));
        }
    }
}

/// Whether the dynamic loader, or the kernel at the program's start, has made this mapping.
pub(super) fn is_part_of_loaded_object(mapping: &Mapping<'_>) -> bool {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        wanted: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer is the one passed below.
        let (base, headers, mapping) = unsafe {
            let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            ((*info).dlpi_addr, headers, &*wanted.cast::<Mapping<'_>>())
        };
        let has_it = headers.iter().filter(|it| it.p_type == libc::PT_LOAD).any(|segment| {
            let start = base.wrapping_add(segment.p_vaddr);
            let origin = (mapping.range.start() as u64).wrapping_sub(mapping.offset);
            AddrRange::saturating(start as usize, segment.p_filesz as usize).overlaps(mapping.range)
                && start.wrapping_sub(segment.p_offset) == origin
        });
        has_it.into()
    }
    let wanted = std::ptr::from_ref(mapping).cast_mut().cast();
    // SAFETY: the callback only reads the mapping, and only during the call.
    let search = || Ok::<_, NoMemory>(unsafe { libc::dl_iterate_phdr(Some(visit), wanted) } != 0);
    without_forks(search) == Ok(true)
}
