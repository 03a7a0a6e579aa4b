#![doc = include_str!("../README.md")]

mod cause;
mod domain;
mod error;
mod fork;
mod key;
mod pages;
mod registrar;
mod rights;
mod routes;
mod sys;

pub use domain::{Domain, device_names};
pub use error::Error;
pub use key::{Key, Region};
pub use registrar::Verbs;
