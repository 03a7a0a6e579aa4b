//! What a running monitor says that it cannot hear in this process.

use std::fmt;

/// A way in which this process could change pages without a monitor's hearing of it.
///
/// Under `monitors=auto` a cache answers it with a monitor that
/// [sees every call](crate::Monitor::sees_every_call), or else with uncached service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlindSpot {
    unheard: Unheard,
    reason: &'static str,
}

/// The calls that a monitor may miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unheard {
    /// Nothing so far, but the program is about to set up a way for [`Discards`](Self::Discards).
    /// Watching for them from now on saves retiring every entry then.
    DiscardsSoon,
    /// Advice that drops pages. The monitor still hears every change to the mappings themselves.
    Discards,
    /// Any call that changes pages.
    Anything,
    /// The monitor has not found out yet. Requests are served uncached meanwhile. So are hits, while
    /// the monitor has raised a [`Doubt`](crate::support::Doubt).
    NotKnownYet,
}

impl BlindSpot {
    /// The `reason` names the cause, such as a library, and what the user can do about it.
    pub const fn new(unheard: Unheard, reason: &'static str) -> Self {
        Self { unheard, reason }
    }

    /// The calls that may be missed.
    pub const fn unheard(self) -> Unheard {
        self.unheard
    }

    /// The cause, as text for a person.
    pub const fn reason(self) -> &'static str {
        self.reason
    }
}

impl fmt::Display for BlindSpot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason)
    }
}
