//! How a monitor says no.

use mrcache_process::heap::NoMemory;
use std::borrow::Cow;
use std::{error, fmt};

/// Why a monitor cannot start or answer, and what to change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    reason: Cow<'static, str>,
    is_for_a_tool: bool,
}

impl Refusal {
    /// A refusal for the given reason.
    pub fn new(reason: impl Into<Cow<'static, str>>) -> Self {
        Self { reason: reason.into(), is_for_a_tool: false }
    }

    /// Marks a refusal that is only due to a checking tool, such as a sanitizer. So that a program
    /// can be checked with its usual settings, a cache then does without this monitor, if the
    /// `monitors` option also names one that [sees every call](crate::Monitor::sees_every_call).
    #[must_use]
    pub fn for_a_tool(self) -> Self {
        Self { is_for_a_tool: true, ..self }
    }

    /// Whether it is marked with [`for_a_tool`](Self::for_a_tool).
    pub fn is_for_a_tool(&self) -> bool {
        self.is_for_a_tool
    }
}

impl From<NoMemory> for Refusal {
    fn from(_: NoMemory) -> Self {
        Self::new("the process is out of memory")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl error::Error for Refusal {}

/// Why a monitor cannot watch a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unwatchable {
    reason: &'static str,
    stopped: bool,
}

impl Unwatchable {
    /// This memory cannot be watched; other memory may be.
    pub const fn new(reason: &'static str) -> Self {
        Self { reason, stopped: false }
    }

    /// The monitor has stopped working. It must have published
    /// [`Event::ANYTHING`](crate::Event::ANYTHING) first.
    pub const fn stopped(reason: &'static str) -> Self {
        Self { reason, stopped: true }
    }

    /// The reason, as text for a person.
    pub const fn reason(self) -> &'static str {
        self.reason
    }

    /// Whether another monitor should take this one's place.
    pub const fn is_stopped(self) -> bool {
        self.stopped
    }
}

impl fmt::Display for Unwatchable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason)
    }
}

impl error::Error for Unwatchable {}
