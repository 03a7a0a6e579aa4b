//! One-sided reads over RDMA, through `verbs.c`.

use crate::memory::mapping::map;
use crate::memory::unforked::Unforked;
use crate::{Error, ErrorKind, Remote, RemoteRead};
use mrcache::{AcquireOptions, Cache, Handle};
use mrcache_process::{Pages, heap};
use parking_lot::Mutex;
use std::ffi::{c_int, c_void};
use std::{fmt, io, ptr, thread};
use verbs_reg::Verbs;

unsafe extern "C" {
    fn mrcache_window_verbs_post(
        qp: *mut c_void,
        id: u64,
        into: u64,
        len: u32,
        lkey: u32,
        from: u64,
        rkey: u32,
    ) -> c_int;
    fn mrcache_window_verbs_poll(qp: *mut c_void, id: &mut u64, status: &mut u32) -> c_int;
}

const BUFFER_LEN: usize = 64 << 10;
const READ_ID: u64 = u64::from_be_bytes(*b"mrcwread");

type QueuePairs = dyn Fn(usize) -> Result<*mut c_void, Error> + Send + Sync;

/// Reads with `IBV_WR_RDMA_READ` on the caller's reliable-connected queue pairs, one read at a
/// time, through a buffer of its own. So a lookup registers nothing, and works at the lock limit.
///
/// A transport that shares its completion queues implements [`RemoteRead`] itself.
pub struct VerbsRead(Unforked<Reader>);

struct Reader {
    queue_pair: Box<QueuePairs>,
    handle: Handle<Verbs>,
    buffer: Pages,
    /// Guards the buffer. True if a read into it has not been seen to end.
    in_flight: Mutex<bool>,
}

impl VerbsRead {
    /// `queue_pair` gives the `struct ibv_qp *` that leads to a rank, and may connect it first.
    /// This call is local and can fail: pass its result through [`agree`](crate::agree).
    ///
    /// # Safety
    /// Each queue pair is in the cache's first domain and outlives the read. During a read,
    /// nothing else is in flight on its send completion queue, and nothing else polls that.
    /// Its `timeout` must not be zero, or a dead peer is waited for for ever.
    pub unsafe fn new(
        cache: &Cache<Verbs>,
        queue_pair: impl Fn(usize) -> Result<*mut c_void, Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let (queue_pair, buffer) = (heap::boxed(queue_pair)?, map(BUFFER_LEN)?);
        let (start, exact) = (buffer.range().start(), AcquireOptions::new().uncached());
        let access = cache.registrar().domains()[0].read_target_access();
        let handle = cache.acquire_with(start, BUFFER_LEN, access, exact)?;
        Ok(Self(Unforked::new(Reader { queue_pair, handle, buffer, in_flight: Mutex::new(false) })))
    }
}

fn failed(message: &'static str) -> Error {
    Error::new(ErrorKind::Read, message)
}

impl Reader {
    fn read_part(&self, qp: *mut c_void, from: Remote, into: &mut [u8]) -> Result<(), Error> {
        let rkey = from.key().try_into().map_err(|_| failed("the key is no rkey"))?;
        let mut in_flight = self.in_flight.lock();
        if *in_flight {
            return Err(failed("an earlier read never completed; make a new reader"));
        }
        let (buffer, lkey) = (self.buffer.range().start(), self.handle.key().lkey());
        let len = into.len() as u32;
        // SAFETY: the queue pair is alive, and the lock makes the buffer ours.
        let errno = unsafe {
            mrcache_window_verbs_post(qp, READ_ID, buffer as u64, len, lkey, from.addr(), rkey)
        };
        if errno != 0 {
            return Err(io::Error::from_raw_os_error(errno).into());
        }
        *in_flight = true;
        let (mut id, mut status) = (0, 0);
        loop {
            // SAFETY: the queue pair is alive.
            match unsafe { mrcache_window_verbs_poll(qp, &mut id, &mut status) } {
                0 => thread::yield_now(),
                1 if id == READ_ID => break,
                1 => return Err(failed("the completion queue is in use elsewhere")),
                _ => return Err(failed("ibv_poll_cq failed")),
            }
        }
        *in_flight = false;
        if status != 0 {
            let message = format_args!("the read ended with ibv_wc_status {status}");
            return Err(Error::text(ErrorKind::Read, message));
        }
        // SAFETY: the read has ended, and the buffer is at least as long as `into`.
        unsafe { ptr::copy_nonoverlapping(buffer as *const u8, into.as_mut_ptr(), into.len()) };
        Ok(())
    }
}

impl RemoteRead for VerbsRead {
    fn read(&self, rank: usize, from: Remote, into: &mut [u8]) -> Result<(), Error> {
        let reader = self.0.get()?;
        let qp = (reader.queue_pair)(rank)?;
        if qp.is_null() {
            return Err(failed("there is no queue pair to that rank"));
        }
        let mut parts = (0..).step_by(BUFFER_LEN).zip(into.chunks_mut(BUFFER_LEN));
        parts.try_for_each(|(offset, part)| reader.read_part(qp, from.plus(offset), part))
    }
}

impl fmt::Debug for VerbsRead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerbsRead").finish_non_exhaustive()
    }
}
