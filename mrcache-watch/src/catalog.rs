//! The monitors that this build has, and starting one of them.

use crate::{Error, ErrorKind};
use monitor_core::registered_monitors;
use monitor_core::{DeviceMonitor, Monitor, Refusal, manual};
use mrcache_process::{heap, with_stack_room};
use std::fmt::Display;

/// The monitors that the `monitors` option can name: those compiled in, then third parties'.
pub fn available_monitors() -> impl Iterator<Item = &'static dyn Monitor> {
    let built_in = [
        #[cfg(feature = "memhooks")]
        monitor_memhooks::MONITOR,
        #[cfg(feature = "ucx")]
        monitor_ucx::MONITOR,
        #[cfg(feature = "uffd")]
        monitor_uffd::MONITOR,
        #[cfg(feature = "cuda")]
        monitor_cuda::MONITOR,
        #[cfg(feature = "hip")]
        monitor_hip::MONITOR,
        manual::MONITOR,
    ];
    built_in.into_iter().chain(registered_monitors())
}

/// The device sides of the available monitors.
pub fn device_monitors() -> impl Iterator<Item = &'static dyn DeviceMonitor> {
    available_monitors().filter_map(Monitor::as_device)
}

/// When a monitor is started. Only while a cache opens may that take the dynamic loader's lock.
#[derive(Clone, Copy)]
pub(crate) enum Occasion {
    Opening,
    Request,
}

/// Starts a monitor, and logs how that went.
pub(super) fn start(monitor: &dyn Monitor, occasion: Occasion) -> Result<(), Refusal> {
    let name = monitor.name();
    let result = with_stack_room(|| match occasion {
        Occasion::Opening => monitor.start(),
        Occasion::Request => monitor.start_in_request(),
    })
    .inspect(|()| mrcache_log::info!(monitor = name, "the monitor is running"));
    result.inspect_err(|why| mrcache_log::info!(monitor = name, %why, "the monitor cannot start"))
}

/// Starts a monitor without which the cache does not open.
pub(super) fn require(monitor: &dyn Monitor, occasion: Occasion) -> Result<(), Error> {
    start(monitor, occasion).map_err(|why| cannot_start(monitor, "", &why))
}

/// In the error, `role` follows the monitor's name.
pub(super) fn cannot_start(monitor: &dyn Monitor, role: &str, why: &Refusal) -> Error {
    unavailable(format_args!("monitor `{}`{role} cannot start: {why}", monitor.name()))
}

pub(super) fn unavailable(message: impl Display) -> Error {
    Error::new(ErrorKind::MonitorUnavailable, heap::text(message))
}
