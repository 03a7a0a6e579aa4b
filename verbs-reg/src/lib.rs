//! An mrcache registrar for libibverbs.
#![allow(dead_code)]

mod domain;
mod error;
mod sys;

pub use domain::{Domain, device_names};
pub use error::Error;
