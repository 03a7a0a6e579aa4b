//! The trait through which the cache pins memory.

mod capabilities;
mod diagnose;
mod dmabuf;
mod error;
mod request;

pub use capabilities::Capabilities;
pub(crate) use diagnose::{Failure, Shortage, note_device_registration};
pub(crate) use dmabuf::Lent;
pub use error::RegistrarError;
pub(crate) use request::Identity;
pub use request::Request;

/// Makes and undoes registrations.
///
/// The methods are called from any thread, several at once, never on the event path and never
/// under a lock of the cache. They may allocate, unmap and call the cache. A panic is caught.
///
/// A call to the cache, and the drop of one of its handles, may deregister. So make neither while
/// holding a lock that `deregister` or `retired` takes. Calls to other caches never come here.
pub trait Registrar: Send + Sync + 'static {
    /// What the transport needs in order to use a registration. Up to two words are stored
    /// beside the entry's range; a larger key is boxed.
    type Key: Send + Sync + 'static;

    /// Registers `request.range()`. On failure nothing may stay pinned.
    fn register(&self, request: &Request) -> Result<Self::Key, RegistrarError>;

    /// Undoes a registration that no handle holds. It is not tried again after a failure.
    /// After a success no device reaches the memory through the key, unless the registrar declares
    /// [lingering transfers](Capabilities::lingering_transfers).
    fn deregister(&self, key: Self::Key) -> Result<(), RegistrarError>;

    /// Says, once and before `deregister`, that a cached registration will serve no new request.
    /// Handles may still hold it. This is the moment to tell peers who have its remote key.
    fn retired(&self, _key: &Self::Key, _request: &Request) {}

    /// What the registrar knows of itself and of its device. It is asked once, as the cache opens.
    fn capabilities(&self) -> Capabilities {
        Capabilities::new()
    }

    /// Whether the kernel charges this registrar's device memory to `RLIMIT_MEMLOCK`. It does for
    /// peer memory, which is registered by its address, and not for a dma-buf. Only memory that is
    /// charged counts against the default of `max_bytes`.
    ///
    /// It is asked before and after each registration of device memory, so a registrar that learns
    /// its route by trying may answer for the route that it took last.
    fn locks_device_memory(&self) -> bool {
        false
    }

    /// Whether every registration of device memory so far has gone through a dma-buf. Once one has
    /// not, this is `false` for good, from before that `register` returns.
    ///
    /// A dma-buf keeps its other pages when a part of it is unmapped, where a peer-memory module
    /// revokes them all. So only with this does one registration take in a whole run of mappings.
    fn uses_only_dmabufs(&self) -> bool {
        false
    }
}
