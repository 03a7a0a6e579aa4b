//! One monitor of host memory.

use crate::check::Check;
use monitor_core::{KnownMappings, Monitor};

/// Whether it reports the reuse of an address before the call returns, as hooks on libc do.
pub(super) fn is_hooks(monitor: &dyn Monitor) -> bool {
    monitor.reports_reuse() && !monitor.is_deferred()
}

/// A monitor, with the answers that misses and hits need kept at hand.
pub(super) struct Host {
    monitor: &'static dyn Monitor,
    known: Option<&'static dyn KnownMappings>,
    position: u32,
    is_hooks: bool,
    is_deferred: bool,
}

impl Host {
    pub(super) fn new(position: u32, monitor: &'static dyn Monitor) -> Self {
        let (known, is_deferred) = (monitor.known_mappings(), monitor.is_deferred());
        Self { monitor, known, position, is_hooks: is_hooks(monitor), is_deferred }
    }

    #[inline]
    pub(super) fn monitor(&self) -> &'static dyn Monitor {
        self.monitor
    }

    #[inline]
    pub(super) fn known_mappings(&self) -> Option<&'static dyn KnownMappings> {
        self.known
    }

    /// Its place in the order of asking, which is below 64.
    pub(super) fn position(&self) -> u32 {
        self.position
    }

    pub(super) fn bit(&self) -> u64 {
        1 << self.position
    }

    #[inline]
    pub(super) fn is_hooks(&self) -> bool {
        self.is_hooks
    }

    #[inline]
    pub(super) fn is_deferred(&self) -> bool {
        self.is_deferred
    }

    /// What a hit must check if it relies on this monitor alone.
    pub(super) fn check(&self) -> Check {
        if self.is_deferred { Check::Sole } else { Check::Nothing }
    }

    /// Whether, beside hooks, it keeps hits waiting only while it is publishing events.
    pub(super) fn can_back_up(&self) -> bool {
        !self.is_deferred || self.monitor.holds_hits()
    }
}
