//! Two ways to cache the memory of a device that this library does not know.
//!
//! The device here is a pretence, so `cargo run --example other_device` needs no hardware.

#![allow(unexpected_cfgs, reason = "`inventory` names a system that this compiler lacks")]

use anyhow::{Result, ensure};
use mrcache::monitor::{Allocation, DeviceMonitor, Monitor, Refusal, Role, Unwatchable, manual};
use mrcache::{Access, AcquireOptions, AddrRange, Cache, Config, MemoryKind};
use mrcache::{Registrar, RegistrarError, Request};

/// Any number will do, such as the one that your transport already has for this vendor.
const KIND: MemoryKind = MemoryKind::Other(3);

/// Stands for the vendor's library. It has room for one allocation, and numbers them.
mod driver {
    use mrcache::AddrRange;
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    const MEMORY: AddrRange = AddrRange::saturating(0x00f0_0000_0000_0000, 64 << 20);
    static ID: AtomicU64 = AtomicU64::new(0);

    /// Frees the last allocation, and makes another at the same address.
    pub fn allocate_again() -> AddrRange {
        ID.fetch_add(1, SeqCst);
        MEMORY
    }

    pub fn describe(addr: usize) -> Option<(AddrRange, u64)> {
        MEMORY.contains(AddrRange::saturating(addr, 1)).then(|| (MEMORY, ID.load(SeqCst)))
    }
}

/// The first way: a monitor, through which every cache in the process asks the driver.
struct Accelerator;

static MONITOR: Accelerator = Accelerator;
mrcache::monitor::register_monitor!(MONITOR);

impl Monitor for Accelerator {
    fn name(&self) -> &'static str {
        "accelerator"
    }

    fn start(&self) -> Result<(), Refusal> {
        Ok(())
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        Err(Unwatchable::new("it watches no host memory"))
    }

    fn as_device(&self) -> Option<&dyn DeviceMonitor> {
        Some(self)
    }
}

impl DeviceMonitor for Accelerator {
    fn kind(&self) -> MemoryKind {
        KIND
    }

    fn is_in_use(&self) -> bool {
        true
    }

    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
        Ok(driver::describe(addr).map(|(range, id)| Allocation::new(KIND, 0, range, id)))
    }

    /// A real monitor notes the allocation here, and has `sweep` report it once it has gone. Freed
    /// memory otherwise stays registered until its address is asked for, or its entry is evicted.
    fn watch_allocation(&self, _: &Allocation) -> Result<(), Unwatchable> {
        Ok(())
    }

    fn is_current(&self, allocation: &Allocation) -> bool {
        driver::describe(allocation.range.start()) == Some((allocation.range, allocation.id))
    }
}

/// Stands for the transport. Its key is the number of the allocation that it has registered.
struct Transport;

impl Registrar for Transport {
    type Key = Option<u64>;

    fn register(&self, request: &Request) -> Result<Self::Key, RegistrarError> {
        println!("  registering {} of {} memory", request.range(), request.location().kind);
        Ok(driver::describe(request.range().start()).map(|(_, id)| id))
    }

    fn deregister(&self, _: Self::Key) -> Result<(), RegistrarError> {
        Ok(())
    }
}

/// Sends twice from each of two allocations at one address. `on_free` is called in between.
fn send(options: AcquireOptions, on_free: fn(AddrRange)) -> Result<()> {
    let cache = Cache::new(Transport, Config::from_env()?)?;
    for _ in 0..2 {
        let buffer = driver::allocate_again();
        for _ in 0..2 {
            let handle = cache.acquire_with(buffer.start(), 4096, Access::LOCAL_READ, options)?;
            let now = driver::describe(buffer.start()).map(|(_, id)| id);
            ensure!(*handle.key() == now && handle.location().kind == KIND, "the key is stale");
        }
        on_free(buffer);
    }
    println!("  {} hits, {} misses", cache.counters().hits, cache.counters().misses);
    Ok(())
}

fn main() -> Result<()> {
    println!("with a monitor:");
    send(AcquireOptions::new(), |_| {})?;

    // The second way needs no monitor: the transport says what the memory is, and reports its frees.
    println!("on the transport's word:");
    send(AcquireOptions::new().reported_device(KIND, 0), manual::report)
}
