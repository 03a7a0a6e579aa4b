//! Why a protection domain cannot be had.

use mrcache_process::heap;
use std::{fmt, io};

/// Why a [`Domain`](crate::Domain) or a [`Verbs`](crate::Verbs) cannot be made.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs cannot be loaded.
    #[non_exhaustive]
    NoLibrary {
        /// What the dynamic loader said.
        reason: String,
    },
    /// libibverbs finds no device at all.
    NoDevice,
    /// There are devices, but none of that name.
    #[non_exhaustive]
    UnknownDevice {
        /// The name asked for.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },
    /// The pointer to the protection domain is null.
    NullDomain,
    /// Relaxed ordering was asked for, and this libibverbs is too old for it.
    NoRelaxedOrdering,
    /// The allocator has refused.
    OutOfMemory,
    /// A call into libibverbs failed.
    #[non_exhaustive]
    Call {
        /// The function, and the device if there is one.
        call: String,
        /// What it answered.
        error: io::Error,
    },
}

/// Not a `From`, which would make an unstable type part of the interface.
pub(crate) fn no_memory<E>(_: E) -> Error {
    Error::OutOfMemory
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoLibrary { reason } => {
                write!(f, "libibverbs cannot be loaded ({reason}); install rdma-core")
            }
            Self::NoDevice => f.write_str(
                "libibverbs finds no RDMA device; check that the NIC's driver and ib_uverbs are \
                 loaded, that its provider library is installed and that /dev/infiniband is visible",
            ),
            Self::UnknownDevice { name, known } => {
                let known = heap::joined(|| known.iter(), ", ");
                write!(f, "no RDMA device is named `{name}`; this machine has {known}")
            }
            Self::NullDomain => f.write_str("the pointer to the protection domain is null"),
            Self::NoRelaxedOrdering => f.write_str(
                "relaxed ordering needs ibv_reg_mr_iova2, which came with rdma-core 28; \
                 this libibverbs is older",
            ),
            Self::Call { call, error } => write!(f, "{call} failed: {}", heap::shown(error)),
            Self::OutOfMemory => f.write_str("the process is out of memory"),
        }
    }
}

impl std::error::Error for Error {}
