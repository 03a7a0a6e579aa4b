//! The `MRCACHE_<KEY>` variables.
#![expect(unsafe_code, reason = "`std` cannot read the environment without allocating")]

use super::spelling::trimmed;
use crate::terms::Error;
use mrcache_process::heap;
use std::ffi::{CStr, c_char};
use std::fmt::{self, Display};

const PREFIX: &str = "MRCACHE_";
/// These set no option of a cache, and are read where they are used.
const OF_THE_PROCESS: [&str; 3] = ["LOG", "REPORT", "RUN_PID"];

/// Visits the name, the key and the value of each that is not empty.
pub(super) fn for_each_of_ours(
    mut visit: impl FnMut(&str, &str, &str) -> Result<(), Error>,
) -> Result<(), Error> {
    for_each_variable(|variable| {
        if !variable.starts_with(PREFIX.as_bytes()) {
            return Ok(());
        }
        let variable = heap::string(lossy(variable)).map_err(Error::no_memory)?;
        let (name, value) = variable.split_once('=').unwrap_or((&variable, ""));
        let key = &name[PREFIX.len()..];
        if trimmed(value).is_empty() || OF_THE_PROCESS.contains(&key) {
            return Ok(());
        }
        visit(name, key, value)
    })
}

/// Visits each `NAME=value` of the environment, which `std` could only copy, or else abort.
fn for_each_variable(mut visit: impl FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error> {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // SAFETY: null, or C strings up to a null pointer. Whoever changes the environment, in C or
    // in Rust, must see to it that no other thread reads it meanwhile.
    unsafe {
        let mut next = environ;
        while let Some(variable) = next.as_ref().filter(|variable| !variable.is_null()) {
            visit(CStr::from_ptr(*variable).to_bytes())?;
            next = next.add(1);
        }
    }
    Ok(())
}

fn lossy(bytes: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
        bytes.utf8_chunks().try_for_each(|chunk| {
            write!(
                f,
                "{}{}",
                chunk.valid(),
                if chunk.invalid().is_empty() { "" } else { "\u{fffd}" }
            )
        })
    })
}
