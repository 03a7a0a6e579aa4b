//! The registrars under a C cache: the caller's table of functions, and the one type that stands
//! for that or for a Rust registrar.

pub mod callbacks;

pub(crate) mod any;
