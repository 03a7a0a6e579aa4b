//! What a cache asks of the monitors: where memory is, whether it can be watched, and whether a
//! registration of it is still fresh. Nothing here knows an entry or a registrar.

mod catalog;
mod check;
mod choice;
mod devices;
mod hosts;
mod location;

pub use catalog::available_monitors;
pub(crate) use catalog::device_monitors;
pub(crate) use check::{Check, Verdict};
pub(crate) use choice::Choice;
pub(crate) use devices::Place;
pub(crate) use location::Origin;
pub use location::{Location, classify};

use crate::terms::{Error, Uncached};
use devices::Devices;
use hosts::Hosts;
use monitor_core::{AddrRange, MemoryKind};

/// The monitors of one cache.
pub(crate) struct Monitors {
    hosts: Hosts,
    devices: Devices,
}

impl Monitors {
    pub(crate) fn start(choice: &Choice, strict: bool) -> Result<Self, Error> {
        Ok(Self { hosts: Hosts::start(choice, strict)?, devices: Devices::start(choice)? })
    }

    /// The names of the monitors that are in use now.
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.hosts.names().chain(self.devices.names())
    }

    /// Finds out where the memory of a request is, and readies device memory for RDMA. A miss
    /// calls it once, whether or not its registration will be kept.
    #[inline]
    pub(crate) fn locate(
        &self,
        asked: AddrRange,
        stated: Option<MemoryKind>,
    ) -> Result<Place, Error> {
        self.devices.locate(asked, stated)
    }

    /// Has `pages`, which are at `place`, watched, and says what a hit on them must check.
    #[inline]
    pub(crate) fn watch(&self, place: &Place, pages: AddrRange) -> Result<Check, Uncached> {
        place.watched().unwrap_or_else(|| self.hosts.watch(pages))
    }

    /// Makes the check before a hit. The caller holds the registration, and asks for the bytes
    /// `_asked` of it.
    #[inline]
    pub(crate) fn confirm(&self, check: Check, origin: &Origin, _asked: AddrRange) -> Verdict {
        match check {
            Check::Nothing => Verdict::Fresh,
            Check::Device => devices::confirm(origin),
            Check::Backup | Check::Sole => self.hosts.confirm(check),
        }
    }
}
