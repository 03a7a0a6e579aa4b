//! Which monitors a cache runs, and what it asks of them.

use crate::choice::Choice;
use crate::entry::Check;
use crate::location::Origin;
use crate::{Error, ErrorKind, Uncached, UncachedReason};
use monitor_core::internal::{heap, registered_monitors};
use monitor_core::{AddrRange, DeviceMonitor, Monitor, Refusal, Role, manual};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

const HOOKS: &str = "memhooks";
const UFFD: &str = "uffd";
/// What `auto` tries for host memory, in order.
const AUTO: [&str; 3] = [HOOKS, "ucx", UFFD];
const STRICT: [&str; 2] = [HOOKS, UFFD];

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

pub(crate) fn device_monitors() -> impl Iterator<Item = &'static dyn DeviceMonitor> {
    available_monitors().filter_map(Monitor::as_device)
}

pub(crate) fn by_name(name: &str) -> Option<&'static dyn Monitor> {
    available_monitors().find(|monitor| monitor.name() == name)
}

struct Host {
    monitor: &'static dyn Monitor,
    is_hooks: bool,
    is_deferred: bool,
}

struct Device {
    name: &'static str,
    monitor: &'static dyn DeviceMonitor,
    /// One that was not chosen still tells device pointers from host pointers.
    chosen: bool,
}

pub(crate) struct Monitors {
    /// The hooks come first, because the role of the others depends on them.
    hosts: Vec<Host>,
    /// Under `auto`, the one of `hosts` that is running; past the end if none is.
    current: Option<AtomicUsize>,

    devices: Vec<Device>,
    strict: bool,
    /// Whether `uffd` is the only deferred monitor, and may count on the hooks.
    may_back_up: bool,
}

impl Monitors {
    pub(crate) fn start(choice: &Choice, strict: bool) -> Result<Self, Error> {
        let is_auto = matches!(choice, Choice::Auto);
        let is_strict = strict && (is_auto || choice.names().next().is_some());
        let names = || {
            let chosen = choice.names().filter(|name| !(is_strict && STRICT.contains(name)));
            let all = chosen.chain(STRICT.into_iter().filter(|_| is_strict));
            all.clone().filter(|name| *name == HOOKS).chain(all.filter(|name| *name != HOOKS))
        };
        names().try_for_each(|name| start_named(name, strict))?;

        let one_of_many = is_auto && !strict;
        let hosts = names()
            .chain(AUTO.into_iter().filter(|_| one_of_many))
            .filter_map(by_name)
            .filter(|monitor| monitor.as_device().is_none());
        let devices = available_monitors().filter_map(|monitor| {
            let name = monitor.name();
            Some(Device {
                name,
                monitor: monitor.as_device()?,
                chosen: is_auto || names().any(|chosen| chosen == name),
            })
        });
        let host = |monitor: &'static dyn Monitor| Host {
            monitor,
            is_hooks: monitor.name() == HOOKS,
            is_deferred: monitor.is_deferred(),
        };
        let monitors = Self {
            may_back_up: !strict
                && hosts.clone().all(|monitor| !monitor.is_deferred() || monitor.name() == UFFD),
            hosts: heap::collect(hosts.map(host)).map_err(Error::no_memory)?,
            current: one_of_many.then(AtomicUsize::default),

            devices: heap::collect(devices).map_err(Error::no_memory)?,
            strict,
        };
        monitors.start_first_from(0);
        Ok(monitors)
    }

    /// Under `auto`, runs the first host monitor that starts, from the given one on.
    fn start_first_from(&self, from: usize) {
        static WARNED: AtomicBool = AtomicBool::new(false);
        let Some(current) = &self.current else { return };
        let first = (from..self.hosts.len()).find(|&at| start(self.hosts[at].monitor).is_ok());
        current.fetch_max(first.unwrap_or(self.hosts.len()), Release);
        if first.is_none() && !WARNED.swap(true, Relaxed) {
            tracing::warn!(
                "no monitor for host memory can run, so none is cached; mrcache-info says why"
            );
        }
    }

    /// The host monitors that are running, and the position of the first.
    #[inline]
    fn running(&self) -> (usize, &[Host]) {
        match self.current.as_ref().map(|current| current.load(Acquire)) {
            Some(at) => (at, self.hosts.get(at..=at).unwrap_or_default()),
            None => (0, &self.hosts),
        }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        let hosts = self.running().1.iter().map(|host| host.monitor.name());
        let devices =
            self.devices.iter().filter(|device| device.chosen && device.monitor.is_in_use());
        hosts.chain(devices.map(|device| device.name))
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = &'static dyn DeviceMonitor> {
        self.devices.iter().map(|device| device.monitor)
    }

    /// Has the pages of host memory watched, and says what a hit on them must check.
    #[inline]
    pub(crate) fn watch_host(&self, pages: AddrRange) -> Result<Check, Uncached> {
        // The hooks alone are the usual case, and asking them twice does no harm.
        match self.running().1 {
            [only] if only.is_hooks && only.monitor.watch(pages, Role::Sole).is_ok() => {
                Ok(Check::Nothing)
            }
            _ => self.watch_with_each(pages),
        }
    }

    #[inline(never)]
    fn watch_with_each(&self, pages: AddrRange) -> Result<Check, Uncached> {
        let (position, hosts) = self.running();
        let mut outcome =
            Err(UncachedReason::NoMonitor.because("no monitor for host memory is running"));
        let mut hooked = false;
        for host in hosts {
            let check = if hooked && self.may_back_up { Check::Backup } else { Check::Sole };
            match host.monitor.watch(pages, self.role(check)) {
                Ok(()) if host.is_deferred => outcome = Ok(check),
                Ok(()) => {
                    hooked |= host.is_hooks;
                    outcome = outcome.or(Ok(Check::Nothing));
                }
                Err(why) if why.is_stopped() && self.current.is_some() => {
                    tracing::warn!(monitor = host.monitor.name(), %why, "the monitor has stopped");
                    self.start_first_from(position + 1);
                    return self.watch_host(pages);
                }
                Err(why) => {
                    let refused = Err(UncachedReason::Unwatchable.because(why.reason()));
                    if self.strict {
                        return refused;
                    }
                    outcome = outcome.or(refused);
                }
            }
        }
        outcome
    }

    /// Readies device memory for RDMA, and says whether a registration of `range` may be kept.
    pub(crate) fn watch_device(
        &self,
        origin: &Origin,
        range: AddrRange,
    ) -> Option<Result<Check, Uncached>> {
        let (monitor, allocation) = origin.device()?;
        let watched = monitor.watch_allocation(allocation);
        Some(if let Err(why) = watched {
            Err(UncachedReason::Unwatchable.because(why.reason()))
        } else if !self
            .devices
            .iter()
            .any(|device| device.chosen && device.monitor.kind() == monitor.kind())
        {
            Err(UncachedReason::NoMonitor
                .because("the `monitors` option leaves out this device's monitor"))
        } else if !allocation.range.contains(range) {
            Err(UncachedReason::Unwatchable
                .because("the request reaches beyond its device allocation"))
        } else {
            Ok(Check::Device)
        })
    }

    /// Waits for the events that a hit must not pass.
    #[inline]
    pub(crate) fn settle(&self, check: Check) -> bool {
        let role = self.role(check);
        self.running().1.iter().all(|host| !host.is_deferred || host.monitor.settle(role))
    }

    #[inline]
    fn role(&self, check: Check) -> Role {
        match check {
            Check::Backup => Role::Backup,
            _ if self.strict => Role::Strict,
            _ => Role::Sole,
        }
    }
}

fn start(monitor: &dyn Monitor) -> Result<(), Refusal> {
    let name = monitor.name();
    let result =
        monitor.start().inspect(|()| tracing::info!(monitor = name, "the monitor is running"));
    result.inspect_err(|why| tracing::info!(monitor = name, %why, "the monitor cannot start"))
}

fn start_named(name: &str, strict: bool) -> Result<(), Error> {
    let result = match by_name(name) {
        Some(monitor) => start(monitor),
        None => Err(Refusal::new("this build lacks its cargo feature")),
    };
    let role = if strict && STRICT.contains(&name) { ", which `strict` needs," } else { "" };
    result.map_err(|why| {
        Error::new(
            ErrorKind::MonitorUnavailable,
            heap::text(format_args!("monitor `{name}`{role} cannot start: {why}")),
        )
    })
}
