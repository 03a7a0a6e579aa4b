//! Telling host memory from device memory.

use super::catalog::device_monitors;
use crate::{Error, ErrorKind};
use monitor_core::{AddrRange, Allocation, DeviceMonitor, MemoryKind, Refusal};
use mrcache_process::heap;
use std::fmt;

/// Where some memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The driver's ordinal of the device; `None` for host memory, pinned or not.
    pub device: Option<u32>,
}

/// Says what `addr` points to. It asks the GPU drivers that are compiled in and that the process
/// is using, and starts none. An address that none of them knows is host memory.
pub fn classify(addr: usize) -> Result<Location, Error> {
    let origin = Origin::ask(device_monitors(), AddrRange::saturating(addr, 1));
    Ok(origin.map_err(device_error)?.location())
}

pub(super) fn device_error(refusal: Refusal) -> Error {
    Error::new(ErrorKind::Device, heap::text(refusal))
}

/// The driver that knows some memory, and what it said. The default is plain host memory.
#[derive(Clone, Copy, Default)]
pub struct Origin(Option<(&'static dyn DeviceMonitor, Allocation)>);

impl Origin {
    /// Asks each driver that is in use. One that fails matters only if no other knows `range`.
    #[inline]
    pub(super) fn ask(
        devices: impl Iterator<Item = &'static dyn DeviceMonitor>,
        range: AddrRange,
    ) -> Result<Self, Refusal> {
        let mut unknown = Ok(Self::default());
        for monitor in devices.filter(|monitor| monitor.is_in_use()) {
            match monitor.classify_range(range) {
                Ok(Some(allocation)) => return Ok(Self(Some((monitor, allocation)))),
                Ok(None) => {}
                Err(refusal) => unknown = Err(refusal),
            }
        }
        unknown
    }

    /// Asks the driver of the device memory that the caller says is in `range`.
    pub(super) fn confirm(
        devices: impl Iterator<Item = &'static dyn DeviceMonitor>,
        kind: MemoryKind,
        range: AddrRange,
    ) -> Result<Self, Error> {
        let fail = |message: fmt::Arguments<'_>| Error::new(ErrorKind::Device, heap::text(message));
        let mut failure = None;
        // Two third parties may have chosen the same number.
        for monitor in devices.filter(|monitor| monitor.kind() == kind) {
            failure = Some(match monitor.classify_range(range) {
                Ok(Some(found)) if !found.kind.is_host() => {
                    return Ok(Self(Some((monitor, found))));
                }
                Ok(_) => {
                    fail(format_args!("the {kind} driver does not know this as device memory"))
                }
                Err(why) => device_error(why),
            });
        }
        Err(failure.unwrap_or_else(|| {
            let advice = match kind {
                MemoryKind::Other(_) => "link one in, or say that you report the memory's frees",
                _ => "turn on its cargo feature",
            };
            fail(format_args!("this build has no monitor for {kind} memory; {advice}"))
        }))
    }

    /// The monitor and the allocation, unless this is host memory.
    pub fn device(&self) -> Option<(&'static dyn DeviceMonitor, &Allocation)> {
        let (monitor, allocation) = self.0.as_ref()?;
        (!allocation.kind.is_host()).then_some((*monitor, allocation))
    }

    /// The allocation, unless this is host memory.
    pub fn allocation(&self) -> Option<&Allocation> {
        self.device().map(|(_, allocation)| allocation)
    }

    /// The kind of memory, and its device.
    pub fn location(&self) -> Location {
        /// Inlined, it would be run on host memory's unset bytes too, which valgrind reports.
        #[inline(never)]
        fn known_to_a_driver(origin: &Origin, kind: MemoryKind) -> Location {
            Location { kind, device: origin.allocation().map(|allocation| allocation.device) }
        }
        match &self.0 {
            Some((_, allocation)) => known_to_a_driver(self, allocation.kind),
            None => Location { kind: MemoryKind::Host, device: None },
        }
    }
}
