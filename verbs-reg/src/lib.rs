#![doc = include_str!("../README.md")]

mod device_memory;
mod domain;
mod error;
mod key;
mod registrar;
mod sys;

pub use domain::{Domain, device_names};
pub use error::Error;
pub use key::{Key, Region};
pub use registrar::Verbs;
