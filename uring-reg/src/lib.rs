#![doc = include_str!("../README.md")]

#[deny(unsafe_code)]
mod explain;
mod registrar;
mod ring;
mod sys;
#[deny(unsafe_code)]
mod table;

pub use registrar::Uring;
pub use table::FixedBuffer;
