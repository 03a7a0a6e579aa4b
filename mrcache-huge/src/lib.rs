#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod backing;
mod machine;
mod policy;
#[expect(unsafe_code, reason = "it makes the system calls")]
mod sys;

pub use policy::{HugePages, Scope, Witness};
pub use sys::OwnMapping;
