//! Wording a refusal, also when no memory is left.

use monitor_core::Refusal;
use mrcache_process::heap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::os::unix::ffi::OsStrExt;

pub(crate) fn because(reason: impl Display) -> Refusal {
    Refusal::new(heap::text(reason))
}

pub(crate) fn failed(what: impl Display, error: &io::Error) -> Refusal {
    because(format_args!("{what}: {}", heap::shown(error)))
}

pub(crate) fn named(path: &[u8]) -> impl Display {
    OsStr::from_bytes(path).display()
}
