//! Requests that are served on a thread of the cache's, for a caller who must not wait.

use super::handle::{Handle, lend, mrcache_handle_t};
use super::lifecycle::mrcache_t;
use super::options::{mrcache_acquire_options_t, read};
use crate::boundary::args::{self, Opaque, borrow, null, output};
use crate::boundary::error::{Failure, guard, guard_void};
use crate::boundary::sanitizer::call_program;
use crate::registrar::any::{AnyRegistrar, after_asking, before_asking};
use mrcache::{Acquiring, Error};
use mrcache_process::{heap, lock};
use std::ffi::{c_int, c_void};
use std::pin::Pin;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

/// A request that is being served in the background.
pub struct mrcache_acquiring_t(Acquiring<AnyRegistrar>);

impl mrcache_acquiring_t {
    /// # Safety
    /// The header's rules.
    unsafe fn begin(
        cache: *mut mrcache_t,
        addr: *const c_void,
        len: usize,
        access: u32,
        options: *const mrcache_acquire_options_t,
    ) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let (cache, options) = unsafe { (borrow(cache, "cache")?, read(options)?) };
        before_asking();
        Ok(Self(cache.acquire_in_background(addr as usize, len, args::access(access)?, options)?))
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<Handle, Error>> {
        Pin::new(&mut self.0).poll(&mut Context::from_waker(waker))
    }
}

/// As `mrcache_acquire_with_options`, but a miss is served on a thread of the cache's, and
/// `mrcache_acquiring_poll` gives the outcome. A request waits only behind those of about its own
/// size. It fails with `background=off`. On failure `*acquiring` is null.
///
/// Ownership: pass `*acquiring` to `mrcache_acquiring_free`. It may outlive the cache. The memory
/// and the options' argument must last until the request has ended. A dma-buf's descriptor need not.
/// Threads: any. It does not call the registrar, and waits for no registration.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_acquire_in_background(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const mrcache_acquire_options_t,
    acquiring: *mut *mut mrcache_acquiring_t,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let (acquiring, room) = (output(acquiring, "acquiring", null_mut())?, heap::room()?);
        let begun = mrcache_acquiring_t::begin(cache, addr, len, access, options)?;
        *acquiring = Box::into_raw(Box::write(room, begun));
        Ok(())
    })
}

/// Succeeds with a null `*handle` while the request is being served. Once it has ended, one call
/// gives its handle or its error, and later ones give null again.
///
/// Ownership: release the handle once.
/// Threads: any, one at a time. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_acquiring_poll(
    acquiring: *mut mrcache_acquiring_t,
    handle: *mut *mut mrcache_handle_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, acquiring) = unsafe {
            (
                output(handle, "handle", null_mut())?,
                acquiring.as_mut().ok_or_else(|| null("acquiring"))?,
            )
        };
        if let Poll::Ready(outcome) = acquiring.poll(Waker::noop()) {
            *handle = lend(outcome?);
        }
        Ok(())
    })
}

/// Frees a request, and gives it up if it has not begun. One that has is cached as usual. Null does
/// nothing.
///
/// Ownership: takes the request.
/// Threads: any. It does not wait for the registration.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_acquiring_free(acquiring: *mut mrcache_acquiring_t) {
    if !acquiring.is_null() {
        // SAFETY: it came from `Box::into_raw`, and the caller gives it up.
        guard_void(|| drop(unsafe { Box::from_raw(acquiring) }));
    }
}

/// cbindgen:ignore
type Done = unsafe extern "C" fn(*mut c_void, c_int, *mut mrcache_handle_t);

/// A request that its own waker owns until it has ended.
struct Callback {
    acquiring: Mutex<Option<mrcache_acquiring_t>>,
    done: Done,
    context: Opaque,
}

impl Wake for Callback {
    fn wake(self: Arc<Self>) {
        let mut acquiring = lock(&self.acquiring);
        let polled = acquiring.as_mut().map(|it| it.poll(&self.clone().into()));
        let Some(Poll::Ready(outcome)) = polled else { return };
        *acquiring = None;
        drop(acquiring);
        let mut handle = null_mut();
        let code = guard(|| {
            handle = lend(outcome?);
            Ok(())
        });
        after_asking();
        // SAFETY: the header's rules.
        call_program(|| unsafe { (self.done)(self.context.get(), code, handle) });
    }
}

/// As `mrcache_acquire_in_background`, but `done` gets the outcome: MRCACHE_OK and a handle, or an
/// error's code and null, with its details in `mrcache_last_error`. If this succeeds, `done` is
/// called once, and otherwise never.
///
/// Ownership: `done` gets the handle, to release once. `context` is passed to it.
/// Threads: any. `done` runs on the cache's thread, or on this one if the request has ended by the
/// time that this returns, as a hit has. It may call the library. It also runs in `mrcache_close`,
/// with MRCACHE_ERR_CLOSED, for a request that has not begun, and must then leave that cache alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_acquire_then(
    cache: *mut mrcache_t,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const mrcache_acquire_options_t,
    done: Option<
        unsafe extern "C" fn(context: *mut c_void, code: c_int, handle: *mut mrcache_handle_t),
    >,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let (done, context) = (done.ok_or_else(|| null("done"))?, Opaque::new(context));
        let mut callback = heap::arc(Callback { acquiring: None.into(), done, context })?;
        // SAFETY: the header's rules.
        let begun = unsafe { mrcache_acquiring_t::begin(cache, addr, len, access, options) }?;
        Arc::get_mut(&mut callback).expect("it is new").acquiring = Some(begun).into();
        callback.wake();
        Ok(())
    })
}
