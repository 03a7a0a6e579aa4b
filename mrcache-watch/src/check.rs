//! What a hit must ask the monitors, and what they may answer.

use crate::Uncached;
use monitor_files::SecondMapping;

/// What must be kept with a registration in order to confirm it. The default needs no check.
///
/// Dropping it may unmap memory, so do that with no lock held, and never on the event path.
#[derive(Debug, Default)]
pub struct Watch {
    /// What the monitors that publish events need. It is never [`Check::File`].
    pub(crate) events: Check,
    pub(crate) second: Option<SecondMapping>,
}

impl Watch {
    #[inline]
    pub(crate) fn new(events: Check) -> Self {
        Self { events, second: None }
    }

    /// What confirming it takes.
    #[inline]
    pub fn check(&self) -> Check {
        if self.second.is_some() { Check::File } else { self.events }
    }
}

/// What a hit must do before it may trust a live entry. Only entries with equal checks merge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    /// Nothing, because every event is published before the call that caused it returns. Only
    /// while something is holding hits must such a hit be confirmed, as a monitor may be in doubt.
    #[default]
    Nothing,
    /// Wait if a monitor that backs up the hooks is publishing events at this moment.
    Backup,
    /// Wait until the deferred monitors have published every event.
    Sole,
    /// Do as for other memory, and ask the kernel whether the second mapping still has its pages.
    File,
    /// Ask the driver whether the allocation is still there.
    Device,
}

impl Check {
    /// Whether a hit may leave the check out unless a monitor is holding hits.
    pub fn is_quick(self) -> bool {
        matches!(self, Self::Nothing | Self::Backup)
    }

    /// Whether the device monitors must be swept for as long as such an entry is kept.
    pub fn needs_sweeps(self) -> bool {
        self == Self::Device
    }
}

/// The outcome of a check.
#[derive(Clone, Copy)]
pub enum Verdict {
    /// Every event so far has been published, so the entry is fresh if it is still live.
    Fresh,
    /// The pages have changed, and the entry must be retired.
    Stale,
    /// The monitors cannot tell, so this request is served uncached.
    Unknown(Uncached),
}
