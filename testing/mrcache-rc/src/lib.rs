#![doc = include_str!("../README.md")]

mod address;
#[cfg(test)]
mod layout;
mod queue_pair;
mod sys;
mod work;

pub use address::Address;
pub use queue_pair::QueuePair;
pub use work::{Completion, Local, Remote, Status};

/// Compiles the manual's Rust here, as a published crate cannot include a file from outside itself.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/embedding.md")]
struct Embedding;
