//! One monitor of host memory.

use crate::catalog::available_monitors;
use crate::{Error, Uncached, UncachedReason};
use monitor_core::{KnownMappings, Monitor};
use mrcache_process::heap;

pub(super) const NO_MONITOR: Uncached =
    UncachedReason::NoMonitor.because("no monitor for host memory is running");

/// A monitor, with the answers that misses and hits need kept at hand.
pub(super) struct Host {
    monitor: &'static dyn Monitor,
    known: Option<&'static dyn KnownMappings>,
    is_hooks: bool,
    is_deferred: bool,
}

impl Host {
    /// The result is `None` for a monitor of device memory.
    pub(super) fn new(monitor: &'static dyn Monitor) -> Option<Self> {
        let is_deferred = monitor.is_deferred();
        let (known, is_hooks) = (monitor.known_mappings(), monitor.reports_reuse() && !is_deferred);
        monitor.as_device().is_none().then_some(Self { monitor, known, is_hooks, is_deferred })
    }

    /// The monitors that offer themselves, in the order of their ranks.
    pub(super) fn ranked() -> Result<Vec<Self>, Error> {
        let offered = available_monitors().filter(|it| it.rank().is_some()).filter_map(Self::new);
        let mut hosts = heap::collect(offered).map_err(Error::no_memory)?;
        hosts.sort_unstable_by_key(|host| host.monitor.rank());
        Ok(hosts)
    }

    #[inline]
    pub(super) fn monitor(&self) -> &'static dyn Monitor {
        self.monitor
    }

    #[inline]
    pub(super) fn known_mappings(&self) -> Option<&'static dyn KnownMappings> {
        self.known
    }

    /// Whether it reports the reuse of an address before the call returns, as hooks on libc do.
    #[inline]
    pub(super) fn is_hooks(&self) -> bool {
        self.is_hooks
    }

    #[inline]
    pub(super) fn is_deferred(&self) -> bool {
        self.is_deferred
    }

    /// Whether, beside hooks, it keeps hits waiting only while it is publishing events.
    pub(super) fn can_back_up(&self) -> bool {
        !self.is_deferred || self.monitor.holds_hits()
    }
}
