//! Why a request was registered for itself alone.

use std::fmt;

/// The kinds of reason for serving a request uncached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UncachedReason {
    /// The caller asked for it.
    Requested,
    /// No monitor for this kind of memory is running.
    NoMonitor,
    /// The monitors cannot watch this memory.
    Unwatchable,
    /// It alone exceeds `max_entries` or `max_bytes`. While it is held, it serves other requests too.
    OverLimit,
    /// An event, or another thread's miss, got in the way.
    Raced,
}

impl UncachedReason {
    /// Every reason.
    pub const ALL: &[Self] =
        &[Self::Requested, Self::NoMonitor, Self::Unwatchable, Self::OverLimit, Self::Raced];

    /// A short name, such as `over_limit`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Requested => "requested",
            Self::NoMonitor => "no_monitor",
            Self::Unwatchable => "unwatchable",
            Self::OverLimit => "over_limit",
            Self::Raced => "raced",
        }
    }

    #[doc(hidden)]
    pub const fn because(self, detail: &'static str) -> Uncached {
        Uncached { reason: self, detail }
    }
}

/// Why the cache does not keep a registration. It ends with its last handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uncached {
    reason: UncachedReason,
    detail: &'static str,
}

impl Uncached {
    /// Second mappings take all of their share of the process's. Dropping a watch on a file helps.
    #[doc(hidden)]
    pub const TOO_MANY_MAPPINGS: Self =
        UncachedReason::Unwatchable.because(monitor_files::Obstacle::TooMany.reason());

    /// The kind of reason.
    pub fn reason(self) -> UncachedReason {
        self.reason
    }

    /// The reason in words.
    pub fn detail(self) -> &'static str {
        self.detail
    }
}

impl fmt::Display for Uncached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.detail)
    }
}
