//! The monitors that watch libfabric's entries.

use monitor_core::internal::heap;
use monitor_core::{AddrRange, Monitor, Refusal, Role};
use mrcache::{Cache, Config, Registrar, RegistrarError, Request, available_monitors};

/// The monitors for host memory that a cache with the same options would run.
pub(super) struct Sources {
    hosts: Vec<&'static dyn Monitor>,
    role: Role,
}

impl Sources {
    pub(super) fn start(config: &Config) -> Result<Self, Refusal> {
        let cache = Cache::new(Nothing, config.clone().with_background(false))
            .map_err(|error| Refusal::new(heap::text(error)))?;
        let hosts = heap::collect(available_monitors().filter(|monitor| {
            monitor.as_device().is_none() && cache.monitors().any(|name| name == monitor.name())
        }))?;
        if hosts.is_empty() {
            return Err(Refusal::new("no monitor for host memory runs with these options"));
        }
        let is_strict = config.is_strict();
        Ok(Self { hosts, role: if is_strict { Role::Strict } else { Role::Sole } })
    }

    /// Whether a registration of `range` may be kept.
    pub(super) fn watch(&self, range: AddrRange) -> bool {
        let pages = range.to_pages();
        let watching =
            self.hosts.iter().filter(|host| host.watch(pages, self.role).is_ok()).count();
        watching >= if self.role == Role::Strict { self.hosts.len() } else { 1 }
    }

    /// Whether the events of all earlier calls are published. libfabric does not say which entry
    /// it asks about, so no monitor can be taken for a mere backup.
    pub(super) fn settle(&self) -> bool {
        self.hosts.iter().all(|host| !host.is_deferred() || host.settle(self.role))
    }
}

/// For a cache that is opened only to choose monitors.
struct Nothing;

impl Registrar for Nothing {
    type Key = ();

    fn register(&self, _: &Request) -> Result<(), RegistrarError> {
        Ok(())
    }

    fn deregister(&self, (): ()) -> Result<(), RegistrarError> {
        Ok(())
    }
}
