//! Why the monitors cannot start, or cannot place some memory.

use monitor_core::AddrRange;
use mrcache_process::heap::NoMemory;
use std::borrow::Cow;
use std::{fmt, io};

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The list of monitors cannot be read.
    BadOption,
    /// A monitor that was asked for cannot start.
    MonitorUnavailable,
    /// The memory is not of the stated kind, or its driver cannot answer.
    Device,
    /// The system has denied memory or a thread.
    System,
}

/// What has failed, and what to do about it.
#[derive(Clone, Debug)]
pub struct Error {
    /// The cause.
    pub kind: ErrorKind,
    /// The cause in words.
    pub message: Cow<'static, str>,
    /// The bytes concerned, if the error is about some.
    pub range: Option<AddrRange>,
    /// The `errno` that the system gave, if any.
    pub errno: Option<i32>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), range: None, errno: None }
    }

    pub(crate) fn system(message: &'static str, cause: &io::Error) -> Self {
        Self { errno: cause.raw_os_error(), ..Self::new(ErrorKind::System, message) }
    }

    pub(crate) fn on(self, range: AddrRange) -> Self {
        Self { range: Some(range), ..self }
    }

    pub(crate) fn no_memory(cause: NoMemory) -> Self {
        Self::system("the heap is exhausted", &cause.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
