#![doc = include_str!("../README.md")]

mod explain;
mod registrar;
mod ring;
mod sys;
mod table;

pub use registrar::Uring;
pub use table::FixedBuffer;
