//! What a monitor that hears every new mapping can remember for a cache.

use crate::AddrRange;

/// What is behind some addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Private anonymous memory that can be read or written. Its pages change only through calls
    /// that name their addresses. The data of a loaded program or library counts as such too.
    Anonymous,
    /// Private anonymous memory with no access. Device drivers reserve addresses like that.
    Reserved,
    /// A file, shared memory, a device, or nothing at all.
    Other,
}

/// A monitor's record of which memory is [`Backing::Anonymous`].
///
/// A miss must know what kind of mapping it is in, and asking the kernel takes several times as
/// long as the rest of the miss. The record may forget, but it is never wrong about mapped memory.
pub trait KnownMappings: Sync {
    /// Whether all of `pages` is known to be anonymous.
    fn is_anonymous(&self, pages: AddrRange) -> bool;

    /// A number that changes whenever a mapping is made that the record does not hold as
    /// anonymous, and whenever the record forgets what is still mapped.
    fn version(&self) -> u64;

    /// Takes in what the kernel has said about `pages`. The caller read `version` before it asked,
    /// and nothing is learnt if that has changed since.
    fn learn(&self, pages: AddrRange, backing: Backing, version: u64);
}
