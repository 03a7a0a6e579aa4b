//! Host memory that a GPU driver has pinned is host memory. The driver here is pretended.
#![allow(unexpected_cfgs, reason = "the expansion of `register_monitor!` names a newer target")]

use mrcache::monitor::{Allocation, DeviceMonitor, Monitor, Refusal, Role, Unwatchable};
use mrcache::{Access, AddrRange, Cache, Config, MemoryKind};
use uring_reg::Uring;

/// Says that it has pinned whatever it is asked about, and that the first page is its device's.
struct Driver;

static DRIVER: Driver = Driver;
mrcache::monitor::register_monitor!(DRIVER);

const DEVICE: AddrRange = AddrRange::saturating(0, 4096);

impl Monitor for Driver {
    fn name(&self) -> &'static str {
        "pretended-gpu"
    }
    fn start(&self) -> Result<(), Refusal> {
        Ok(())
    }
    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        unreachable!("a device monitor watches no host memory")
    }
    fn as_device(&self) -> Option<&dyn DeviceMonitor> {
        Some(self)
    }
}

impl DeviceMonitor for Driver {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Cuda
    }
    fn is_in_use(&self) -> bool {
        true
    }
    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
        Ok(Some(match addr < DEVICE.end() {
            true => Allocation::new(MemoryKind::Cuda, 0, DEVICE, 1),
            false => Allocation::new(MemoryKind::PinnedHost, 0, AddrRange::ALL, 2),
        }))
    }
    fn watch_allocation(&self, _: &Allocation) -> Result<(), Unwatchable> {
        Ok(())
    }
    fn is_current(&self, _: &Allocation) -> bool {
        true
    }
}

#[test]
fn pinned_host_memory_is_registered_and_device_memory_is_not() {
    let cache = match Uring::new() {
        Ok(uring) => Cache::new(uring, Config::default()).unwrap(),
        Err(why) => return testkit::skip(&why.to_string()),
    };
    let buffer = vec![0_u8; 64];
    let handle = cache.acquire(&buffer, Access::LOCAL_READ).unwrap();
    assert_eq!(handle.location().kind, MemoryKind::PinnedHost);
    let error = cache.acquire_addr(64, 64, Access::LOCAL_READ).unwrap_err();
    assert!(error.to_string().contains("pins only host memory"), "{error}");
}
