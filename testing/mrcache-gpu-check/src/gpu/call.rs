//! Calling a driver's function by its name.

use anyhow::Result;
use std::ffi::c_int;
use std::fmt;

/// A function that did not return 0.
#[derive(Debug)]
pub struct Failed {
    pub name: &'static str,
    pub code: c_int,
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with error {}", self.name, self.code)
    }
}

impl std::error::Error for Failed {}

/// What the driver returned. It is an error only if the driver was not called.
pub fn code_of<T>(result: Result<T>) -> Result<c_int> {
    result.map_or_else(|error| Ok(error.downcast::<Failed>()?.code), |_| Ok(0))
}

/// Calls a driver's function, and fails unless it returns 0. Each argument has the width that the
/// header gives it; an address, a handle or a stream is a `usize`. A call that succeeds takes
/// nothing from the heap.
macro_rules! call {
    (@any $argument:expr) => { _ };
    ($gpu:expr, $cuda:literal | $hip:literal, $($argument:expr),*) => {{
        let name = $gpu.vendor.pick($cuda, $hip);
        let symbol = $gpu.vendor.pick(concat!($cuda, "\0"), concat!($hip, "\0"));
        let symbol = std::ffi::CStr::from_bytes_with_nul(symbol.as_bytes())?;
        // SAFETY: the arguments are those of the header.
        let code = unsafe {
            let function: Option<unsafe extern "C" fn($(call!(@any $argument)),*) -> std::ffi::c_int> =
                $gpu.library.optional(symbol);
            function.ok_or_else(|| $crate::rig::Skip(format!("the driver has no {name}")))?($($argument),*)
        };
        if code == 0 { anyhow::Ok(()) } else { Err($crate::gpu::call::Failed { name, code }.into()) }
    }};
}
