//! Groups of ranks, and how they reach one outcome. Nothing here knows of memory or windows.
#![deny(unsafe_code)]

pub(crate) mod agree;
pub(crate) mod directory;
pub(crate) mod group;
#[cfg(feature = "mpi")]
#[expect(unsafe_code, reason = "it calls MPI")]
pub(crate) mod mpi;
pub(crate) mod threads;
