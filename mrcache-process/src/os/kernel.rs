//! Small questions to the kernel. Nothing here allocates, locks or panics.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

/// The major and minor version of the running kernel.
pub fn kernel_version() -> Option<(u32, u32)> {
    let mut names = MaybeUninit::<libc::utsname>::uninit();
    // SAFETY: on success the call fills the structure with C strings.
    let release = unsafe {
        (libc::uname(names.as_mut_ptr()) == 0)
            .then(|| CStr::from_ptr(names.assume_init_ref().release.as_ptr()))?
    };
    let mut numbers = release.to_str().ok()?.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Whether `mprotect` can move a process off its pinned pages. It leaves private pages
/// write-protected, and before Linux 5.19 the next write copied a page that had a pin.
pub fn mprotect_moves_pinned_pages() -> bool {
    kernel_version() < Some((5, 19))
}

/// Whether a fork can move the parent off its pinned pages. Before Linux 5.12 it may share them with
/// the child, and the parent's next write then goes to a copy that is not pinned.
pub fn fork_moves_pinned_pages() -> bool {
    kernel_version() < Some((5, 12))
}

/// A file that is open for reading. libc's own `open`, `read` and `close` are cancellation points,
/// which neither a hook nor a call into the library may add.
pub struct RawFile(libc::c_long);

impl RawFile {
    pub(crate) fn open(path: &CStr) -> io::Result<Self> {
        Self::open_with(path, libc::O_RDONLY)
    }

    /// Unless `flags` has `O_PATH`, closing it drops the POSIX locks that this thread's table of
    /// descriptors has on the file.
    pub fn open_with(path: &CStr, flags: libc::c_int) -> io::Result<Self> {
        let flags = flags | libc::O_CLOEXEC;
        // SAFETY: the path is a C string.
        match unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) } {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(Self(fd)),
        }
    }

    /// Its number.
    pub fn descriptor(&self) -> libc::c_int {
        self.0 as libc::c_int
    }

    /// Leaves the file open, under a number that is not a standard stream's.
    pub fn keep(self) -> io::Result<libc::c_int> {
        if self.descriptor() > libc::STDERR_FILENO {
            return Ok(std::mem::ManuallyDrop::new(self).descriptor());
        }
        // SAFETY: the descriptor is open.
        match unsafe {
            libc::fcntl(self.descriptor(), libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1)
        } {
            -1 => Err(io::Error::last_os_error()),
            copy => Ok(copy),
        }
    }

    /// Takes a descriptor back.
    ///
    /// # Safety
    /// [`keep`](Self::keep) has given it, and it is still open.
    pub unsafe fn kept(descriptor: libc::c_int) -> Self {
        Self(descriptor.into())
    }

    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the buffer is writable for its length.
        let count =
            unsafe { libc::syscall(libc::SYS_read, self.0, buffer.as_mut_ptr(), buffer.len()) };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }
}

impl Drop for RawFile {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

/// As much of a text file as fits `buffer`, up to any byte that is not UTF-8.
pub fn read_file<'a>(path: &CStr, buffer: &'a mut [u8]) -> io::Result<&'a str> {
    let file = RawFile::open(path)?;
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(buffer[..filled].utf8_chunks().next().map_or("", |chunk| chunk.valid()))
}

/// Sleeps for at least `time`. Unlike `std`'s sleep, it does not panic if the call is denied.
pub fn nap(time: Duration) {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        // SAFETY: the structure outlives the call, and the remainder is not asked for.
        unsafe { libc::syscall(libc::SYS_nanosleep, &timespec(left), 0_usize) };
    }
}

/// Runs `body`, and puts `errno` back as it was.
#[inline]
pub fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: `errno` is in libc's static thread-local block, which every thread has throughout.
    unsafe {
        let errno = libc::__errno_location();
        let (saved, result) = (*errno, body());
        *errno = saved;
        result
    }
}

/// Whether the word at `addr` has this value. It has not if it is unmapped, which does no harm here.
/// `None` means that the kernel does not say.
pub(crate) fn holds_word(addr: usize, value: usize) -> Option<bool> {
    const COMPARE: libc::c_int = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    let bytes = value.to_ne_bytes();
    for (addr, half) in (addr..).step_by(4).zip(bytes.as_chunks().0) {
        let half = u32::from_ne_bytes(*half);
        let errno = keeping_errno(|| {
            // SAFETY: with no waiter to wake or to move, the call only compares.
            let status =
                unsafe { libc::syscall(libc::SYS_futex, addr, COMPARE, 0, 0_usize, addr, half) };
            io::Error::last_os_error().raw_os_error().filter(|_| status < 0)
        });
        if let Some(errno) = errno {
            return matches!(errno, libc::EAGAIN | libc::EFAULT).then_some(false);
        }
    }
    Some(true)
}

/// The words at `addr`, unless they are unmapped or the kernel refuses.
pub fn read_words<const N: usize>(addr: usize) -> Option<[usize; N]> {
    let mut words = [0; N];
    let iov_len = size_of_val(&words);
    let local = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(addr), iov_len };
    // SAFETY: only `words` is written. The caller names itself, as the main thread may have ended.
    let read = keeping_errno(|| unsafe {
        let caller = libc::syscall(libc::SYS_gettid) as libc::pid_t;
        libc::process_vm_readv(caller, &local, 1, &remote, 1, 0)
    });
    (read == iov_len as isize).then_some(words)
}

pub(crate) fn timespec(time: Duration) -> libc::timespec {
    libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() }
}
