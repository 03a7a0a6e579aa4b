#![doc = include_str!("../README.md")]

#[deny(unsafe_code)]
mod cause;
mod domain;
#[deny(unsafe_code)]
mod error;
mod fork;
mod key;
mod pages;
#[deny(unsafe_code)]
mod parallel;
#[deny(unsafe_code)]
mod registrar;
#[deny(unsafe_code)]
mod rights;
#[deny(unsafe_code)]
mod routes;
mod sys;

pub use domain::{Domain, device_names};
pub use error::Error;
pub use key::{Key, Region};
pub use registrar::Verbs;
