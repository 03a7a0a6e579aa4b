//! A registration that the caller makes outright, and vouches for.

use super::cache::{Cache, checked};
use super::handle::Handle;
use crate::engine::{AcquireOptions, deregister_pool};
use crate::registrar::{Registrar, Request};
use crate::terms::{Access, Error};
use std::fmt;

impl<R: Registrar> Cache<R> {
    /// Registers a pool outright. The caller promises to keep its pages until the [`Pool`] has gone.
    ///
    /// Until then it serves every request and [`find`](Self::find) inside it at the speed of a plain
    /// hit, in any kind of memory, with any monitors or none, and whatever the limits. A request must
    /// have the pool's tag and dma-buf, if it has those. Under `rights=any` it may ask for any of the
    /// pool's rights, and its key then has them all. Under `rights=exact` it must ask for the same.
    ///
    /// An event on its pages still retires it, as do [`flush`](Self::flush) and
    /// [`invalidate`](Self::invalidate). Requests are then served as if it were not there.
    pub fn register(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Pool<R>, Error> {
        let mut request = Request::new(checked(addr, len)?, access);
        options.add_to(&mut request)?;
        Ok(Pool(Some(Handle::new(self.ours()?.register_pool(&request, options)?))))
    }
}

/// A registration from [`Cache::register`]. Dropping it does as [`deregister`](Self::deregister)
/// does. It may outlive its cache.
#[must_use = "the pool is deregistered when this is dropped"]
pub struct Pool<R: Registrar>(Option<Handle<R>>);

impl<R: Registrar> Pool<R> {
    /// Its key, its range, and whether it has been retired. A clone of the handle keeps the
    /// registration valid, but does not keep it serving requests.
    pub fn handle(&self) -> &Handle<R> {
        self.0.as_ref().expect("only the pool's end takes its handle")
    }

    /// Ends the pool's service, and deregisters it on this thread. If handles still hold it, the
    /// result is [`StillHeld`](crate::ErrorKind::StillHeld), and it goes after the last of them.
    ///
    /// Like [`Cache::reclaim`], it deregisters the other retired entries too, and returns the first failure.
    pub fn deregister(mut self) -> Result<(), Error> {
        self.end()
    }

    fn end(&mut self) -> Result<(), Error> {
        self.0.take().map_or(Ok(()), |handle| deregister_pool(handle.into_hold()))
    }
}

impl<R: Registrar> Drop for Pool<R> {
    fn drop(&mut self) {
        _ = self.end(); // A failure of the registrar is counted and logged.
    }
}

impl<R: Registrar> fmt::Debug for Pool<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(self.handle()).finish()
    }
}
