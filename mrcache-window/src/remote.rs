//! Places in a peer's memory, and how the embedder reads them.

use crate::Error;
use std::sync::Arc;

/// What a transport needs to reach bytes on another rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Remote {
    addr: u64,
    key: u64,
}

impl Remote {
    /// The place at `addr` under `key`.
    pub const fn new(addr: u64, key: u64) -> Self {
        Self { addr, key }
    }

    /// The address to put in the work request.
    pub const fn addr(self) -> u64 {
        self.addr
    }

    /// The remote key, as the target's function in [`Windows::new`](crate::Windows::new) gave it.
    pub const fn key(self) -> u64 {
        self.key
    }

    pub(crate) const fn plus(self, offset: u64) -> Self {
        Self { addr: self.addr.wrapping_add(offset), ..self }
    }
}

/// A one-sided read, with which a dynamic window fetches its peers' tables.
pub trait RemoteRead: Send + Sync {
    /// Fills `into`, which is neither empty nor registered, from the memory of `rank`, which is
    /// never the caller's own.
    ///
    /// The bytes may be read in any order, but each during this call. No lock of the window is
    /// held, so it may drive progress, and attach, detach and resolve. An error fails the lookup
    /// with [`ErrorKind::Read`](crate::ErrorKind::Read), which keeps its text and `errno`.
    fn read(&self, rank: usize, from: Remote, into: &mut [u8]) -> Result<(), Error>;
}

impl<T: RemoteRead + ?Sized> RemoteRead for Arc<T> {
    fn read(&self, rank: usize, from: Remote, into: &mut [u8]) -> Result<(), Error> {
        (**self).read(rank, from, into)
    }
}
