//! Collective and dynamic windows.

// The header lists things in this order.
pub mod codes;

pub mod callbacks;

pub mod collective;

pub mod local;

pub(crate) use codes::MEANINGS;
