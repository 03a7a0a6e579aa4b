//! The trait through which the cache pins memory.

mod diagnose;
mod error;
mod request;

pub(crate) use diagnose::Failure;
pub use error::RegistrarError;
pub use request::Request;

/// Makes and undoes registrations.
///
/// The methods are called from any thread, several at once, never on the event path and never
/// under a lock of the cache. They may allocate, unmap and call the cache. A panic is caught.
///
/// A call to any cache in the process may deregister, so do not call one while holding a lock
/// that `deregister` takes.
pub trait Registrar: Send + Sync + 'static {
    /// What the transport needs in order to use a registration. Up to two words are stored
    /// beside the entry's range; a larger key is boxed.
    type Key: Send + Sync + 'static;

    /// Registers `request.range()`. On failure nothing may stay pinned.
    fn register(&self, request: &Request) -> Result<Self::Key, RegistrarError>;

    /// Undoes a registration that no handle holds. It is not tried again after a failure.
    fn deregister(&self, key: Self::Key) -> Result<(), RegistrarError>;

    /// Says, once and before `deregister`, that a cached registration will serve no new request.
    /// Handles may still hold it. This is the moment to tell peers who have its remote key.
    fn retired(&self, _key: &Self::Key, _request: &Request) {}
}
