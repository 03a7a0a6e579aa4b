//! A request that is served on a thread of the cache's.

use super::cache::{Cache, checked};
use super::handle::Handle;
use crate::engine::{AcquireOptions, Outcome};
use crate::registrar::{Registrar, Request};
use crate::terms::{Access, Error, ErrorKind};
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

impl<R: Registrar> Cache<R> {
    /// As [`acquire_with`](Self::acquire_with), for a thread that must not wait. A hit is ready at
    /// once. A miss is served on a thread of the cache's, whether or not the result is being polled.
    ///
    /// A request waits only behind those that are smaller than 1 MiB, or less than 16 times its own
    /// size, or like itself 4 GiB or more. The memory and the options' argument must last until it
    /// has ended; a dma-buf's descriptor need not. It fails with `background=off`.
    ///
    /// ```no_run
    /// # use mrcache::{Access, AcquireOptions, Cache, Error, Registrar};
    /// # async fn send(cache: &Cache<impl Registrar>, addr: usize, len: usize) -> Result<(), Error> {
    /// let handle = cache.acquire_in_background(addr, len, Access::LOCAL_READ, AcquireOptions::new())?.await?;
    /// # Ok(()) }
    /// ```
    pub fn acquire_in_background(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Acquiring<R>, Error> {
        if !self.config().has_background() {
            let message = "`background=off` forbids the cache to register on a thread of its own";
            return Err(Error::new(ErrorKind::BadOption, message));
        }
        let mut request = Request::new(checked(addr, len)?, access);
        options.add_to(&mut request)?;
        let outcome = self.ours()?.acquire_in_background(request, options.in_background())?;
        Ok(Acquiring { outcome, registrar: PhantomData })
    }
}

/// The future of [`Cache::acquire_in_background`]. It works on any executor, or can be polled with
/// [`Waker::noop`](std::task::Waker::noop), and it borrows nothing.
///
/// Dropping it gives the request up, unless that has begun: the registration is then cached as usual.
/// Closing the cache fails a request that has not begun with [`ErrorKind::Closed`].
#[must_use = "dropping it gives the request up"]
pub struct Acquiring<R: Registrar> {
    outcome: Arc<Outcome>,
    registrar: PhantomData<fn(R) -> R>,
}

impl<R: Registrar> Future for Acquiring<R> {
    type Output = Result<Handle<R>, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.outcome.poll(context.waker()).map_ok(Handle::new)
    }
}

impl<R: Registrar> Drop for Acquiring<R> {
    fn drop(&mut self) {
        self.outcome.cancel();
    }
}

impl<R: Registrar> fmt::Debug for Acquiring<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquiring").finish_non_exhaustive()
    }
}
