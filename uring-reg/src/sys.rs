//! The calls on a ring's buffer table. They need only its descriptor, so any binding's ring will do.

use mrcache::AddrRange;
use mrcache_process::heap;
use std::ffi::{c_uint, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{null, null_mut};

const UNREGISTER_BUFFERS: c_uint = 1;
const REGISTER_BUFFERS2: c_uint = 15;
const REGISTER_BUFFERS_UPDATE: c_uint = 16;

const EMPTY: libc::iovec = libc::iovec { iov_base: null_mut(), iov_len: 0 };

/// `struct io_uring_rsrc_register`.
#[repr(C)]
#[derive(Default)]
struct Register {
    count: u32,
    flags: u32,
    reserved: u64,
    data: u64,
    tags: u64,
}

/// `struct io_uring_rsrc_update2`.
#[repr(C)]
#[derive(Default)]
struct Update {
    offset: u32,
    reserved: u32,
    data: u64,
    tags: u64,
    count: u32,
    reserved2: u32,
}

/// Gives the ring a table of empty slots. The flag for a sparse table would need Linux 5.19.
pub(crate) fn create_table(ring: BorrowedFd, slots: u16) -> io::Result<()> {
    let empty = heap::filled(EMPTY, slots.into())?;
    let table = Register { count: slots.into(), data: empty.as_ptr() as u64, ..Default::default() };
    register(ring, REGISTER_BUFFERS2, (&raw const table).cast(), size_of::<Register>())
}

pub(crate) fn destroy_table(ring: BorrowedFd) -> io::Result<()> {
    register(ring, UNREGISTER_BUFFERS, null(), 0)
}

/// Pins `range` in a slot, or empties the slot.
pub(crate) fn set_slot(ring: BorrowedFd, slot: u16, range: Option<AddrRange>) -> io::Result<()> {
    let buffer = range.map_or(EMPTY, |range| libc::iovec {
        iov_base: range.start() as *mut c_void,
        iov_len: range.len(),
    });
    let data = &raw const buffer as u64;
    let update = Update { offset: slot.into(), data, count: 1, ..Default::default() };
    register(ring, REGISTER_BUFFERS_UPDATE, (&raw const update).cast(), size_of::<Update>())
}

fn register(ring: BorrowedFd, code: c_uint, argument: *const c_void, len: usize) -> io::Result<()> {
    loop {
        // SAFETY: for these codes the kernel only reads the argument, and checks every address.
        if unsafe {
            libc::syscall(libc::SYS_io_uring_register, ring.as_raw_fd(), code, argument, len)
        } >= 0
        {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}
