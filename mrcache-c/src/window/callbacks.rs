//! The group and the transport, as tables of C functions.

use crate::boundary::args::{Growable, Opaque, null, read_struct};
use crate::boundary::codes::MRCACHE_ERR_BAD_ARGUMENT;
use crate::boundary::error::Failure;
use crate::boundary::sanitizer::call_program;
use mrcache_process::heap;
use mrcache_window::{Error, ErrorKind, Group, Remote, RemoteRead};
use std::ffi::{c_int, c_void};
use std::io;

/// The ranks that share a window. `mrcache_mpi.h` makes one from an MPI communicator.
/// The callbacks return 0 or a negative `errno`, and run only inside a collective call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mrcache_group_t {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// Passed to the callbacks.
    pub context: *mut c_void,
    /// The caller's rank, from 0.
    pub rank: c_int,
    /// The number of ranks.
    pub size: c_int,
    /// Replaces each of `count` values with its minimum over all ranks.
    pub reduce_min:
        Option<unsafe extern "C" fn(context: *mut c_void, values: *mut i64, count: usize) -> c_int>,
    /// Fills `all` with every rank's `len` bytes at `mine`, in rank order.
    pub gather: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            mine: *const c_void,
            len: usize,
            all: *mut c_void,
        ) -> c_int,
    >,
}

// SAFETY: a size, pointers, and two integers that fill a word.
unsafe impl Growable for mrcache_group_t {
    const MIN_SIZE: usize = std::mem::offset_of!(Self, gather) + size_of::<usize>();
}

/// Remote addresses count from the start of their registration, and are not virtual addresses.
pub const MRCACHE_TRANSPORT_OFFSETS: u32 = 1;
/// Tables are read with `process_vm_readv`, in place of `read`. Set it on all ranks or on none,
/// and not with MRCACHE_TRANSPORT_OFFSETS.
pub const MRCACHE_TRANSPORT_PROCESS_READ: u32 = 2;

/// What a window needs of the transport. The callbacks run on the threads that call the window.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mrcache_transport_t {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// Passed to the callbacks.
    pub context: *mut c_void,
    /// Required: turns what `mrcache_key` gives into what a peer needs, such as an `rkey`.
    pub remote_key: Option<unsafe extern "C" fn(context: *mut c_void, key: *mut c_void) -> u64>,
    /// For dynamic windows: reads `len` bytes of another rank into unregistered memory, waits for
    /// them, and returns 0 or a negative `errno`. It may attach, detach and resolve.
    pub read: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            rank: c_int,
            addr: u64,
            key: u64,
            into: *mut c_void,
            len: usize,
        ) -> c_int,
    >,
    /// MRCACHE_TRANSPORT_ bits.
    pub flags: u32,
    /// How many regions this rank can attach, up to 1048576. 0 means 4096.
    pub capacity: u32,
    /// How long a lookup retries while its target is in mid-update. 0 means 5 seconds.
    pub timeout_ms: u64,
}

// SAFETY: a size, pointers, and integers that fill whole words.
unsafe impl Growable for mrcache_transport_t {
    const MIN_SIZE: usize = std::mem::offset_of!(Self, timeout_ms) + size_of::<u64>();
}

/// A copy of the caller's group, with both its callbacks.
pub(super) struct CGroup(mrcache_group_t);

impl CGroup {
    /// # Safety
    /// `group` is null, or is a group whose callbacks work for as long as the result is used.
    pub unsafe fn new(group: *const mrcache_group_t) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let group @ mrcache_group_t { rank, size, .. } = unsafe { read_struct(group, "group") }?;
        group.reduce_min.ok_or_else(|| null("group->reduce_min"))?;
        group.gather.ok_or_else(|| null("group->gather"))?;
        if !(0..size).contains(&rank) {
            let text = format_args!("there is no rank {rank} in a group of {size}");
            return Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
        }
        Ok(Self(group))
    }
}

impl Group for CGroup {
    fn rank(&self) -> usize {
        self.0.rank as usize
    }

    fn size(&self) -> usize {
        self.0.size as usize
    }

    fn reduce_min(&self, values: &mut [i64]) -> Result<(), Error> {
        // SAFETY: the promise made to `new`.
        let call = |reduce: unsafe extern "C" fn(_, _, _) -> _| unsafe {
            reduce(self.0.context, values.as_mut_ptr(), values.len())
        };
        check(call_program(|| self.0.reduce_min.map(call)))
    }

    fn gather(&self, mine: &[u8], all: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the promise made to `new`; the windows give `all` room for every rank.
        let call = |gather: unsafe extern "C" fn(_, _, _, _) -> _| unsafe {
            gather(self.0.context, mine.as_ptr().cast(), mine.len(), all.as_mut_ptr().cast())
        };
        check(call_program(|| self.0.gather.map(call)))
    }
}

/// The transport's `read`.
pub(super) struct CRead {
    context: Opaque,
    read: unsafe extern "C" fn(*mut c_void, c_int, u64, u64, *mut c_void, usize) -> c_int,
}

impl CRead {
    /// The transport's callback, if it has one.
    pub(super) fn of(transport: &mrcache_transport_t) -> Option<Self> {
        Some(Self { context: Opaque::new(transport.context), read: transport.read? })
    }
}

impl RemoteRead for CRead {
    fn read(&self, rank: usize, from: Remote, into: &mut [u8]) -> Result<(), Error> {
        let (context, bytes) = (self.context.get(), into.as_mut_ptr().cast());
        // SAFETY: the header makes the callback last as long as the window.
        let status = call_program(|| unsafe {
            (self.read)(context, rank as _, from.addr(), from.key(), bytes, into.len())
        });
        check(Some(status))
    }
}

fn check(status: Option<c_int>) -> Result<(), Error> {
    match status.unwrap_or(-libc::ENOSYS) {
        0 => Ok(()),
        status @ -4095..0 => Err(io::Error::from_raw_os_error(-status).into()),
        status => Err(Error::new(
            ErrorKind::Other,
            heap::text(format_args!("the callback returned {status}")),
        )),
    }
}
