//! How a scenario ends.

use std::{fmt, io};

/// What the judge found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The memory was cached, and the next request got the new pages.
    Fresh,
    /// The memory was not cached, and the next request got the new pages.
    Uncached,
    /// The next request got the old pages.
    Stale,
    /// A race that has a known gap did not fall into it this time.
    Eluded,
    /// The monitor cannot work under this allocator, and said so.
    Refused,
    /// The scenario needs a later kernel.
    NotApplicable,
    /// This machine lacks something.
    Skipped,
    /// It crashed, hung, or broke a rule of its own.
    Failed,
}

impl Outcome {
    const ALL: [Self; 8] = [
        Self::Fresh,
        Self::Uncached,
        Self::Stale,
        Self::Eluded,
        Self::Refused,
        Self::NotApplicable,
        Self::Skipped,
        Self::Failed,
    ];

    /// One word.
    pub fn name(self) -> &'static str {
        ["fresh", "uncached", "stale", "eluded", "refused", "inapplicable", "skipped", "failed"]
            [self as usize]
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|outcome| outcome.name() == name)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why an attempt reached no verdict.
#[derive(Debug)]
pub(crate) enum Setback {
    /// The order of events that the scenario is about did not come to pass. Try again.
    Again(&'static str),
    Skip(String),
    Fail(String),
}

pub(crate) type Attempt<T = Outcome> = Result<T, Setback>;

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EEXIST) => Self::Again("something else took the address"),
            Some(libc::ENOSYS) => Self::Skip(format!("a call is missing or denied: {error}")),
            _ => Self::Fail(error.to_string()),
        }
    }
}

impl From<mrcache::Error> for Setback {
    fn from(error: mrcache::Error) -> Self {
        match error.kind() {
            mrcache::ErrorKind::MonitorUnavailable => Self::Skip(error.to_string()),
            _ => Self::Fail(error.to_string()),
        }
    }
}

/// Fails the scenario unless `holds`.
pub(crate) fn require(holds: bool, rule: &str) -> Attempt<()> {
    if holds { Ok(()) } else { Err(Setback::Fail(format!("it is not true that {rule}"))) }
}
