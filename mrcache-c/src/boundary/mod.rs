//! What every function needs to cross between C and Rust: checking its arguments, and turning a
//! failure or a panic into a code. Nothing here knows the rest of the crate.

pub mod codes;
pub mod error;

pub(crate) mod args;
pub(crate) mod details;
pub(crate) mod reserve;
pub(crate) mod sanitizer;
pub(crate) mod text;
