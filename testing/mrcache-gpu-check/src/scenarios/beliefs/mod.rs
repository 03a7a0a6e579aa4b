//! What the monitors believe of a driver. Each belief prints the driver's own answers before it
//! judges them, so that one which is wrong can be put right from the output alone.

pub mod copies;
pub mod kernels;
pub mod mappings;
pub mod nic;

use crate::rig::{Skip, skip};
use anyhow::Result;
use std::fmt::Debug;

/// Prints a call's result, and passes it on.
fn shown<T: Debug>(what: &str, result: Result<T>) -> Result<T> {
    match &result {
        Ok(value) => println!("{what}: {value:x?}"),
        Err(error) if error.is::<Skip>() => {}
        Err(error) => println!("{what}: {error}"),
    }
    result
}

/// Skips a belief that is about something which this machine lacks.
fn needs(has_it: bool, what: &str) -> Result<()> {
    if has_it { Ok(()) } else { skip(format!("needs {what}")) }
}
