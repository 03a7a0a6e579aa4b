//! A cache of ours that registers nothing, and has an entry wherever libfabric has one.
//!
//! Whether memory can be watched, and whether it has changed, takes more than events to tell: a file
//! may need a check, and a new library may have to be read. A cache does all that for its own
//! entries, so libfabric's are judged by asking for the same bytes here.

use monitor_core::{AddrRange, Refusal};
use mrcache::{
    Access, AcquireOptions, Cache, Config, MemoryKind, Registrar, RegistrarError, Request,
};
use mrcache::{UncachedReason, available_monitors};
use mrcache_process::heap;
use mrcache_report as report;

/// libfabric has monitors of its own for the memory of devices.
const ON_HOST: AcquireOptions = AcquireOptions::new().kind(MemoryKind::Host);

pub(super) struct Witness(Cache<Nothing>);

impl Witness {
    /// It has no limits, so an entry lasts until its pages change.
    pub(super) fn start(config: &Config) -> Result<Self, Refusal> {
        let config = config.clone().with_max_entries(usize::MAX).with_max_bytes(usize::MAX);
        let cache = report::unlisted(|| Cache::new(Nothing, config.with_background(false)))
            .map_err(|error| Refusal::new(heap::text(error)))?;
        let mut hosts = available_monitors().filter(|monitor| monitor.as_device().is_none());
        if !hosts.any(|monitor| cache.monitors().any(|name| name == monitor.name())) {
            return Err(Refusal::new("no monitor for host memory runs with these options"));
        }
        cache.monitors().for_each(report::note_monitor);
        Ok(Self(cache))
    }

    /// Whether a registration of `range` may be kept.
    pub(super) fn watch(&self, range: AddrRange) -> bool {
        let handle = self.0.acquire_with(range.start(), range.len(), Access::LOCAL_READ, ON_HOST);
        let Ok(uncached) = handle.map(|handle| handle.uncached()) else { return false };
        if let Some(why) = uncached.filter(|why| why.reason() == UncachedReason::Unwatchable) {
            report::note_advice(why.detail());
        }
        uncached.is_none()
    }

    /// Whether `range` is still watched, once the events of all earlier calls are published.
    pub(super) fn vouches_for(&self, range: AddrRange) -> bool {
        let found = self.0.find(range.start(), range.len(), Access::LOCAL_READ, ON_HOST);
        found.is_ok_and(|handle| handle.is_some())
    }
}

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
