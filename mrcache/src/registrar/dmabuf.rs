//! A dma-buf that came with a request.
#![expect(unsafe_code, reason = "it uses a descriptor that the caller has lent")]

use monitor_core::{AddrRange, DmaBuf};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// A dma-buf, and where it lies in the caller's addresses.
#[derive(Clone, Copy)]
pub(crate) struct Lent {
    /// `None` once the request has returned, and the caller may have closed it.
    fd: Option<RawFd>,
    /// The device and the inode, which no other dma-buf has while a registration keeps this one.
    file: [u64; 2],
    /// The address that stands for the dma-buf's first byte.
    base: u64,
    /// Before Linux 5.3 all dma-bufs share one inode, whose size is zero.
    size: u64,
}

impl Lent {
    /// Looks at the descriptor of a dma-buf that has the byte `addr` at `offset`.
    pub(crate) fn identify(fd: RawFd, addr: usize, offset: u64) -> io::Result<Self> {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: the call takes any number, and fills the structure if it succeeds.
        let status = unsafe {
            if libc::fstat(fd, status.as_mut_ptr()) != 0 {
                return Err(io::Error::last_os_error());
            }
            status.assume_init()
        };
        let (file, base) = ([status.st_dev, status.st_ino], (addr as u64).wrapping_sub(offset));
        Ok(Self { fd: Some(fd), file, base, size: status.st_size as u64 })
    }

    /// Whether its [`identity`](Self::identity) tells it from every other dma-buf.
    pub(super) fn is_unique(self) -> bool {
        self.size > 0
    }

    /// Whether it is known to have all of `range`.
    pub(super) fn has(self, range: AddrRange) -> bool {
        let offset = (range.start() as u64).wrapping_sub(self.base);
        self.size.checked_sub(offset).is_some_and(|rest| range.len() as u64 <= rest)
    }

    /// Words that are not all zero, and are equal where two requests mean the same pages.
    pub(super) fn identity(self) -> [u64; 3] {
        [!self.file[0], self.file[1], self.base]
    }

    /// Has it stand for a descriptor of our own, which it returns.
    pub(super) fn keep_open(&mut self) -> io::Result<Option<OwnedFd>> {
        // SAFETY: the caller of `AcquireOptions::dmabuf` keeps it open until its call returns.
        let duplicate = |fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
        let ours = self.fd.map(duplicate).transpose()?;
        self.fd = ours.as_ref().map(AsRawFd::as_raw_fd);
        Ok(ours)
    }

    pub(super) fn returned(self) -> Self {
        Self { fd: None, ..self }
    }

    /// A descriptor of its own for the registrar, with the offset of `addr`.
    ///
    /// A registrar may keep a copy of its request, and by then the number may name another file.
    /// That one is not even duplicated, because closing it would drop the program's locks on it.
    pub(super) fn duplicate(self, addr: usize) -> Option<DmaBuf> {
        let is_same = |fd: RawFd| Self::identify(fd, 0, 0).is_ok_and(|now| now.file == self.file);
        let lent = self.fd.filter(|fd| is_same(*fd))?;
        // SAFETY: the call takes any number, and returns a new descriptor or -1.
        let fd = unsafe {
            let fd = libc::fcntl(lent, libc::F_DUPFD_CLOEXEC, 3);
            (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))?
        };
        is_same(fd.as_raw_fd()).then(|| DmaBuf::new(fd, (addr as u64).wrapping_sub(self.base)))
    }
}
