//! What a cache asks of the monitors of device memory.

use super::catalog::{Occasion, available_monitors, device_monitors, require};
use super::check::{Check, Verdict};
use super::choice::Choice;
use super::location::{Origin, device_error};
use crate::{Error, ErrorKind, Uncached, UncachedReason};
use monitor_core::{AddrRange, DeviceMonitor, MemoryKind};
use mrcache_process::heap;
use std::ptr;

const UNCLASSIFIED: Uncached =
    UncachedReason::Unwatchable.because("a GPU driver could not say what the address is");
const LEFT_OUT: Uncached =
    UncachedReason::NoMonitor.because("the `monitors` option leaves out this device's monitor");
const OFF: Uncached = UncachedReason::NoMonitor.because("the `monitors` option is `none`");
const SPANNING: Uncached =
    UncachedReason::Unwatchable.because("the request reaches beyond its device allocation");

/// Where the memory of a request is. The default is plain host memory.
#[derive(Clone, Copy, Default)]
pub struct Place {
    origin: Origin,
    watched: Option<Result<Check, Uncached>>,
}

impl Place {
    /// The driver that knows the memory, if one does.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The part of `range` that one registration of this memory may cover.
    #[inline]
    pub fn clip(&self, range: AddrRange) -> AddrRange {
        self.origin.allocation().and_then(|it| it.range.intersection(range)).unwrap_or(range)
    }

    /// Memory that the caller says is on a device, and whose frees it reports. No driver is asked.
    pub fn reported(kind: MemoryKind, device: u32, may_keep: bool) -> Result<Self, Error> {
        if kind.is_host() {
            let text = "host memory is on no device; to report its frees, use `monitors=manual`";
            return Err(Error::new(ErrorKind::Device, text));
        }
        let watched = if may_keep { Ok(Check::Nothing) } else { Err(OFF) };
        Ok(Self { origin: Origin::reported(kind, device), watched: Some(watched) })
    }

    /// All the bytes of the allocation, or of the mappings, that a monitor watches here.
    pub fn watched_allocation(&self) -> Option<AddrRange> {
        let allocation =
            self.origin.allocation().filter(|_| self.watched == Some(Ok(Check::Device)));
        allocation.map(|allocation| allocation.range)
    }

    /// These mappings with their neighbours in the same reservation, watched and ready for RDMA.
    /// Each side ends before the first that is not wanted. `wants` is given that mapping, and the
    /// length that the run would have with it. `None` if there are no such neighbours.
    pub fn with_neighbours(&self, wants: impl Fn(AddrRange, usize) -> bool) -> Option<Self> {
        let (monitor, own) = self.origin.device().filter(|(_, own)| own.is_mapped)?;
        let (reservation, mut range) = (monitor.reservation(own), self.watched_allocation()?);
        let sides: [fn(AddrRange) -> usize; 2] = [AddrRange::end, |it| it.start().wrapping_sub(1)];
        for beyond in sides {
            while reservation.contains(AddrRange::saturating(beyond(range), 1))
                && let Ok(Some(next)) = monitor.classify(beyond(range))
                && (next.is_mapped, next.kind, next.device) == (true, own.kind, own.device)
                && !range.contains(next.range)
                && wants(next.range, range.hull(next.range).len())
            {
                range = range.hull(next.range);
            }
        }
        let run = (range != own.range).then(|| monitor.classify_range(range).ok()?)??;
        let is_ready = run.range == range
            && monitor.order_copies(range).is_ok()
            && monitor.watch_allocation(&run).is_ok();
        is_ready.then(|| Self { origin: Origin::of(monitor, run), ..*self })
    }

    /// Whether a registration may be kept, unless that is for the monitors of host memory to say.
    #[inline]
    pub(super) fn watched(&self) -> Option<Result<Check, Uncached>> {
        self.watched
    }
}

struct Device {
    name: &'static str,
    monitor: &'static dyn DeviceMonitor,
    /// A monitor that was not chosen still tells device pointers from host pointers.
    chosen: bool,
}

pub(super) struct Devices(Vec<Device>);

impl Devices {
    /// Starts the device monitors that the user has named. The others need no start.
    pub(super) fn start(choice: &Choice, occasion: Occasion) -> Result<Self, Error> {
        let mut named = choice.named().filter(|monitor| monitor.as_device().is_some());
        device_monitors().for_each(DeviceMonitor::prepare);
        named.try_for_each(|monitor| require(monitor, occasion))?;
        let devices = available_monitors().enumerate().filter_map(|(position, monitor)| {
            let chosen = choice.is_auto() || choice.names(position);
            Some(Device { name: monitor.name(), monitor: monitor.as_device()?, chosen })
        });
        heap::collect(devices).map(Self).map_err(Error::no_memory)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        let in_use = self.0.iter().filter(|device| device.chosen && device.monitor.is_in_use());
        in_use.map(|device| device.name)
    }

    fn monitors(&self) -> impl Iterator<Item = &'static dyn DeviceMonitor> {
        self.0.iter().map(|device| device.monitor)
    }

    /// Asks the drivers where the memory is, unless the caller has stated that it is the host's.
    #[inline]
    pub(super) fn locate(
        &self,
        asked: AddrRange,
        stated: Option<MemoryKind>,
    ) -> Result<Place, Error> {
        match stated {
            Some(kind) if kind.is_host() => Ok(Place::default()),
            None if !self.monitors().any(DeviceMonitor::is_in_use) => Ok(Place::default()),
            _ => self.ask_drivers(asked, stated),
        }
    }

    #[inline(never)]
    fn ask_drivers(&self, asked: AddrRange, stated: Option<MemoryKind>) -> Result<Place, Error> {
        let origin = match stated {
            Some(kind) => {
                Origin::confirm(self.monitors(), kind, asked).map_err(|error| error.on(asked))?
            }
            None => match Origin::ask(self.monitors(), asked) {
                Ok(origin) => origin,
                Err(why) => {
                    mrcache_log::warn!(range = %asked, %why, "a GPU driver failed");
                    return Ok(Place { watched: Some(Err(UNCLASSIFIED)), ..Place::default() });
                }
            },
        };
        if let Some((monitor, _)) = origin.device() {
            monitor.order_copies(asked).map_err(|why| device_error(why).on(asked))?;
        }
        Ok(Place { origin, watched: self.watch(&origin, asked) })
    }

    /// Has device memory watched, and says whether a registration of `asked` may be kept.
    fn watch(&self, origin: &Origin, asked: AddrRange) -> Option<Result<Check, Uncached>> {
        let (monitor, allocation) = origin.device()?;
        let is_chosen = |device: &Device| {
            device.chosen
                && ptr::addr_eq(device.monitor, monitor)
                && device.monitor.kind() == monitor.kind()
        };
        Some(match monitor.watch_allocation(allocation) {
            Err(why) => Err(UncachedReason::Unwatchable.because(why.reason())),
            Ok(()) if !self.0.iter().any(is_chosen) => Err(LEFT_OUT),
            Ok(()) if !allocation.range.contains(asked) => Err(SPANNING),
            Ok(()) => Ok(Check::Device),
        })
    }
}

/// Asks the driver whether the memory under `asked` is still that of a registered allocation.
#[inline(never)]
pub(super) fn confirm(origin: &Origin, asked: AddrRange) -> Verdict {
    match origin.device() {
        Some((monitor, allocation)) if !monitor.is_current_in(allocation, asked) => Verdict::Stale,
        _ => Verdict::Fresh,
    }
}
