//! Why there is no buffer.

use crate::chunk::Size;
use mrcache_process::heap::{NoMemory, shown};
use std::{error, fmt, io};

/// Why [`Allocator::alloc`](crate::Allocator::alloc) has failed. Other buffers are not affected.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The length is zero.
    ZeroLength,
    /// The buffer does not fit under the allocator's bound, even with its idle memory given back.
    #[non_exhaustive]
    Full {
        /// The length that was asked for.
        len: usize,
        /// The bytes of the chunks that other buffers are in.
        reserved: usize,
        /// The bound.
        max_bytes: usize,
    },
    /// The system has no memory to map.
    System(io::Error),
    /// The cache could not register a new chunk.
    Register(mrcache::Error),
}

/// Not a `From`, which would make an unstable type part of the interface.
pub(crate) fn no_memory(cause: NoMemory) -> Error {
    Error::System(cause.into())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ZeroLength => f.write_str("the length is zero; an empty message needs no buffer"),
            Self::Full { len, reserved, max_bytes } => write!(
                f,
                "a buffer of {len} bytes does not fit: it needs a chunk of {} bytes, and the \
                 allocator has {reserved} in use and is bounded at {max_bytes}; free some buffers \
                 or raise its `max_bytes`, whose default is at most `ulimit -l`",
                Size::of(*len).smallest_chunk().unwrap_or(*len)
            ),
            Self::System(error) => write!(f, "the allocator gets no memory: {}", shown(error)),
            Self::Register(error) => write!(f, "the allocator cannot register a chunk: {error}"),
        }
    }
}

impl error::Error for Error {}
