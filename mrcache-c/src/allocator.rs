//! The registered allocator. Its codes run from -400 to -499.

use crate::boundary::args::{self, borrow, output};
use crate::boundary::codes::{MRCACHE_ERR_SYSTEM, MRCACHE_ERR_ZERO_LENGTH, Meaning};
use crate::boundary::error::{Failure, guard, guard_void};
use crate::boundary::sanitizer::OrderByKey;
use crate::cache::handle::{lend, mrcache_handle_t};
use crate::cache::lifecycle::{mrcache_t, share};
use crate::registrar::any::{AnyKey, AnyRegistrar, deregistering};
use mrcache_alloc::{Allocator, Error};
use mrcache_process::heap;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};

/// The buffer does not fit under the allocator's bound.
pub const MRCACHE_ERR_ALLOCATOR_FULL: c_int = -400;

pub(crate) const MEANINGS: &[Meaning] = &[(MRCACHE_ERR_ALLOCATOR_FULL, c"allocator full")];

/// Hands out buffers in huge pages that stay registered.
pub struct mrcache_allocator_t(Allocator<AnyRegistrar>);

/// One such buffer. The pointer fits a work request's `wr_id`.
pub enum mrcache_buffer_t {}

/// cbindgen:ignore
type Buffer = mrcache_alloc::Buffer<AnyRegistrar>;

/// A chunk's buffer is freed before its bytes are handed out again.
static FREED: OrderByKey = OrderByKey::new();

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Register(error) => error.into(),
            Error::System(cause) => Self::system("get memory for a buffer", &cause),
            Error::ZeroLength => Self::new(MRCACHE_ERR_ZERO_LENGTH, error),
            Error::Full { .. } => Self::new(MRCACHE_ERR_ALLOCATOR_FULL, error),
            _ => Self::new(MRCACHE_ERR_SYSTEM, error),
        }
    }
}

/// The caller's buffer, which stays the caller's.
///
/// # Safety
/// `buffer` is null or has not been freed.
#[inline]
unsafe fn view(buffer: *const mrcache_buffer_t) -> Option<ManuallyDrop<Buffer>> {
    // SAFETY: it came from `into_raw`, and this copy is not dropped.
    (!buffer.is_null()).then(|| ManuallyDrop::new(unsafe { Buffer::from_raw(buffer as u64) }))
}

/// Opens an allocator whose buffers are registered with `cache`, with the MRCACHE_ACCESS_ bits in
/// `access`. It registers chunks of 2 MiB or more as it needs them, up to `max_bytes` in all.
/// SIZE_MAX means no bound, and 0 means half of the memory that the process may use, and at most
/// RLIMIT_MEMLOCK. In a forked child it starts again, empty. On failure `*allocator` is null.
///
/// Ownership: pass it to `mrcache_allocator_close`, or just exit. The cache may be closed first,
/// which then takes effect when the allocator and its buffers have gone.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_allocator_open(
    cache: *mut mrcache_t,
    access: u32,
    max_bytes: usize,
    allocator: *mut *mut mrcache_allocator_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (allocator, cache) =
            unsafe { (output(allocator, "allocator", null_mut())?, share(cache)?) };
        let new = Allocator::new(cache, args::access(access)?);
        let new = if max_bytes == 0 { new } else { new.with_max_bytes(max_bytes) };
        *allocator = Box::into_raw(heap::boxed(mrcache_allocator_t(new))?);
        Ok(())
    })
}

/// Closes the allocator, and gives back its idle memory. Null does nothing.
///
/// Ownership: takes the allocator. Its buffers stay valid until they are freed.
/// Threads: any, once no other call on this allocator is running. Not from the registrar.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_allocator_close(allocator: *mut mrcache_allocator_t) {
    if !allocator.is_null() {
        // SAFETY: it came from `Box::into_raw`, and the caller gives it up.
        deregistering(|| guard_void(|| drop(unsafe { Box::from_raw(allocator) })));
    }
}

/// Deregisters and unmaps each chunk that has no buffer in it. A thread does that by itself for
/// chunks that have been idle for a few seconds, unless the cache has `background=off`.
///
/// Ownership: buffers stay valid.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_allocator_trim(allocator: *mut mrcache_allocator_t) -> c_int {
    // SAFETY: the header's rules.
    deregistering(|| guard(|| unsafe { borrow(allocator, "allocator") }.map(|it| it.0.trim())))
}

/// The bytes that the allocator keeps registered now, in use or not, or 0 for null.
///
/// Ownership: only borrows the allocator.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_allocator_reserved_bytes(
    allocator: *const mrcache_allocator_t,
) -> usize {
    // SAFETY: the header's rules.
    unsafe { allocator.as_ref() }.map_or(0, |it| it.0.reserved_bytes())
}

/// Gets a buffer of `len` bytes, which are zeroes or what an earlier buffer has left. It is aligned
/// to 256 bytes, and to 4,096 if it is that long. On failure `*buffer` is null.
///
/// Ownership: free the buffer once, after the device has finished with it.
/// Threads: any. If no chunk has room, it calls the registrar on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_alloc(
    allocator: *mut mrcache_allocator_t,
    len: usize,
    buffer: *mut *mut mrcache_buffer_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (buffer, allocator) =
            unsafe { (output(buffer, "buffer", null_mut())?, borrow(allocator, "allocator")?) };
        let new = allocator.0.alloc(len)?;
        FREED.observe(new.key().pointer());
        *buffer = new.into_raw() as *mut mrcache_buffer_t;
        Ok(())
    })
}

/// Frees a buffer. Null does nothing.
///
/// Ownership: takes the buffer.
/// Threads: any, not only the one that allocated it. Once the allocator is closed, it may call the
/// registrar.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_free(buffer: *mut mrcache_buffer_t) {
    // SAFETY: the header's rules.
    if let Some(buffer) = unsafe { view(buffer) } {
        FREED.announce(|| buffer.key().pointer());
        AnyKey::finish_using(|| buffer.key());
        guard_void(|| drop(ManuallyDrop::into_inner(buffer)));
    }
}

/// The buffer's first byte, or null for a null buffer.
///
/// Ownership: the bytes are the caller's until the buffer is freed.
/// Threads: any, and signal handlers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_buffer_addr(buffer: *const mrcache_buffer_t) -> *mut c_void {
    // SAFETY: the header's rules.
    unsafe { view(buffer) }.map_or(null_mut(), |buffer| buffer.addr() as *mut c_void)
}

/// The handle of the buffer's chunk, for `mrcache_key` and the like, or null for a null buffer.
/// Its key exposes the whole chunk: the other buffers in it, also later ones, and nothing else.
///
/// Ownership: the buffer's, and valid until that is freed. Never release it.
/// Threads: any, and signal handlers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_buffer_handle(
    buffer: *const mrcache_buffer_t,
) -> *const mrcache_handle_t {
    // SAFETY: the header's rules. The copy only becomes the word, which nobody releases.
    unsafe { view(buffer).map_or(null_mut(), |buffer| lend(ptr::read(buffer.handle()))) }
}
