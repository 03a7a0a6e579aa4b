//! The group on an MPI communicator, through `mpi.c`.

use crate::{Error, ErrorKind, Group};
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr;

unsafe extern "C" {
    fn mrcache_window_mpi_open(
        comm: *const c_void,
        handle: &mut i64,
        rank: &mut c_int,
        size: &mut c_int,
    ) -> c_int;
    fn mrcache_window_mpi_reduce_min(handle: i64, values: *mut i64, count: c_int) -> c_int;
    fn mrcache_window_mpi_gather(handle: i64, mine: *const u8, len: c_int, all: *mut u8) -> c_int;
}

/// The ranks of the caller's communicator, which is neither duplicated nor freed.
///
/// The caller starts and ends MPI. Errors go to the communicator's error handler first.
#[derive(Debug)]
pub struct MpiGroup {
    handle: i64,
    rank: usize,
    size: usize,
    on_one_thread: PhantomData<*const ()>,
}

impl MpiGroup {
    /// The group of `MPI_COMM_WORLD`.
    ///
    /// # Safety
    /// MPI's thread level lets this thread make calls whenever the group is used.
    pub unsafe fn world() -> Result<Self, Error> {
        // SAFETY: the caller answers for the thread.
        unsafe { Self::open(ptr::null()) }
    }

    /// The group of an intra-communicator. With rsmpi, pass `&comm.as_raw()`.
    ///
    /// # Safety
    /// As for [`world`](Self::world). `C` is the `MPI_Comm` of the MPI that this crate was built
    /// with, and the communicator is not freed while the group is used.
    pub unsafe fn new<C>(comm: &C) -> Result<Self, Error> {
        // SAFETY: the caller answers for the thread and the type.
        unsafe { Self::open(ptr::from_ref(comm).cast()) }
    }

    unsafe fn open(comm: *const c_void) -> Result<Self, Error> {
        let (mut handle, mut rank, mut size) = (0, 0, 0);
        // SAFETY: `comm` is null, or points to an `MPI_Comm`.
        check(unsafe { mrcache_window_mpi_open(comm, &mut handle, &mut rank, &mut size) })
            .map_err(|cause| cause.within(ErrorKind::Group, "the communicator is unusable"))?;
        Ok(Self { handle, rank: rank as usize, size: size as usize, on_one_thread: PhantomData })
    }
}

impl Group for MpiGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn reduce_min(&self, values: &mut [i64]) -> Result<(), Error> {
        let count = count(values.len())?;
        // SAFETY: the communicator is alive, and there are `count` values.
        check(unsafe { mrcache_window_mpi_reduce_min(self.handle, values.as_mut_ptr(), count) })
    }

    fn gather(&self, mine: &[u8], all: &mut [u8]) -> Result<(), Error> {
        super::group::check_gather(self, mine, all)?;
        let len = count(mine.len())?;
        // SAFETY: the communicator is alive, and `all` has room for every rank's part.
        check(unsafe {
            mrcache_window_mpi_gather(self.handle, mine.as_ptr(), len, all.as_mut_ptr())
        })
    }
}

fn count(len: usize) -> Result<c_int, Error> {
    len.try_into().map_err(|_| Error::new(ErrorKind::Group, "it is more than MPI can count"))
}

fn check(status: c_int) -> Result<(), Error> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::new(ErrorKind::Group, "MPI is not initialised, or has been finalised")),
        -2 => Err(Error::new(ErrorKind::Group, "it is null, or an inter-communicator")),
        code => Err(Error::text(ErrorKind::Group, format_args!("MPI returned error code {code}"))),
    }
}
