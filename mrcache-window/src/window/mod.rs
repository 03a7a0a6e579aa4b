//! The two kinds of window, and what makes them.
#![deny(unsafe_code)]

pub(crate) mod dynamic;
pub(crate) mod factory;
pub(crate) mod fixed;
