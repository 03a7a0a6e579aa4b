//! Memory that peers can reach.

use crate::{Error, Remote};
use mrcache::{Handle, Registrar};

/// A held registration, and how a peer addresses the first byte that was asked for.
pub(crate) struct Exposed<R: Registrar> {
    pub handle: Handle<R>,
    pub remote: Remote,
}

impl<R: Registrar> Exposed<R> {
    /// Gives a cached registration back to the cache, and ends any other.
    pub fn release(self) -> Result<(), Error> {
        if self.handle.uncached().is_none() {
            return Ok(());
        }
        match self.handle.revoke() {
            // The embedder cloned the handle, and so chose to keep the registration.
            Err(error) if error.kind() == mrcache::ErrorKind::StillHeld => Ok(()),
            result => Ok(result?),
        }
    }
}
