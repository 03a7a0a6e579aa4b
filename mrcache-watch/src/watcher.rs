//! The two calls: watch a range, and confirm it.

use crate::{Check, Choice, Error, Monitors, Origin, Place, Uncached, Verdict};
use monitor_core::AddrRange;

/// The monitors that run for one cache or feed.
pub struct Watcher(Monitors);

/// What must be kept with a registration to confirm it. Drop it with no lock held, and never on the
/// event path, because that may unmap memory.
#[derive(Default)]
pub struct Watch(Check);

impl Watch {
    /// What confirming it takes.
    pub fn check(&self) -> Check {
        self.0
    }
}

impl Watcher {
    /// Starts the monitors that `choice` stands for.
    pub fn start(choice: &Choice, strict: bool, trusts_files: bool) -> Result<Self, Error> {
        Monitors::start(choice, strict, trusts_files).map(Self)
    }

    /// Whether any monitor of host memory is running.
    pub fn watches_host_memory(&self) -> bool {
        self.0.hosts.running().next().is_some()
    }

    /// The names of the monitors that are in use now.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.names()
    }

    /// Has a range of host memory watched, or says why a registration of it must not be kept.
    /// Call it before registering.
    pub fn watch(&self, range: AddrRange) -> Result<Watch, Uncached> {
        self.0.watch(&Place::default(), range.to_pages()).map(Watch)
    }

    /// Says whether the bytes `asked`, which lie in the range of `watch`, have kept their pages.
    pub fn confirm(&self, watch: &Watch, asked: AddrRange) -> Verdict {
        self.0.confirm(watch.0, &Origin::default(), asked)
    }
}
