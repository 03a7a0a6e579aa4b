#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

// Each module uses only those below it.
mod allocator;

#[expect(unsafe_code, reason = "a buffer lends its bytes, and can be carried as a word")]
mod buffer;

#[expect(unsafe_code, reason = "a record goes onto a list of the shard that it keeps alive")]
mod shard;

mod heap;

mod chunk;

#[expect(unsafe_code, reason = "`rlsf` takes and gives pointers")]
mod units;

mod error;

pub use allocator::Allocator;
pub use buffer::Buffer;
pub use error::Error;
