//! Telling host memory from device memory.

use super::catalog::device_monitors;
use crate::{Error, ErrorKind};
use monitor_core::{
    AddrRange, Allocation, DeviceMonitor, DmaBuf, MemoryKind, Refusal, Unwatchable,
};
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
    pub(super) fn of(monitor: &'static dyn DeviceMonitor, allocation: Allocation) -> Self {
        Self(Some((monitor, allocation)))
    }

    /// Device memory of which only the caller knows. It has no bounds, as host memory has none.
    pub(super) fn reported(kind: MemoryKind, device: u32) -> Self {
        Self::of(&Caller, Allocation::new(kind, device, AddrRange::ALL, 0))
    }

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
        if kind == MemoryKind::Managed {
            let found = Self::ask(devices, range).map_err(device_error)?;
            let unknown = || fail(format_args!("no driver knows this as managed memory"));
            return Some(found).filter(|found| found.location().kind == kind).ok_or_else(unknown);
        }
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

    /// For a run of several mappings, the shortest range that touches them all.
    pub fn span_of_mappings(&self) -> Option<AddrRange> {
        let (monitor, run) = self.device().filter(|(_, run)| run.mappings > 1)?;
        let mapping = |addr| monitor.classify(addr).ok().flatten().map_or(run.range, |it| it.range);
        let (first, last) = (mapping(run.range.start()), mapping(run.range.end() - 1));
        let span = (last.start() + 1).checked_sub(first.end() - 1);
        Some(span.map_or(run.range, |len| AddrRange::saturating(first.end() - 1, len)))
    }

    /// Whether no mapping of a run has been replaced since it was described. It is asked once the
    /// run is registered and events can reach its entry, for hits ask only about their own part.
    pub fn is_intact(&self) -> bool {
        let run = self.device().filter(|(_, run)| run.mappings > 1);
        run.is_none_or(|(monitor, run)| monitor.watch_allocation(run).is_ok())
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

/// Stands in for the monitor of memory whose frees the caller reports.
struct Caller;

impl DeviceMonitor for Caller {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Other(0)
    }

    fn is_in_use(&self) -> bool {
        false
    }

    fn classify(&self, _: usize) -> Result<Option<Allocation>, Refusal> {
        Ok(None)
    }

    fn watch_allocation(&self, _: &Allocation) -> Result<(), Unwatchable> {
        Ok(())
    }

    fn is_current(&self, _: &Allocation) -> bool {
        true
    }

    fn export(&self, _: &Allocation, _: AddrRange) -> Result<DmaBuf, Refusal> {
        Err(Refusal::new("no driver is asked about this memory, so the request must bring one"))
    }
}
