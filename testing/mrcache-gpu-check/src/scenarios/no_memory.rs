//! Each heap allocation fails in turn, in a forked child, which therefore starts the driver itself.

use crate::gpu::Gpu;
use crate::rig::{ACCESS, LARGE, skip};
use crate::standin::StandIn;
use crate::vendor::Vendor;
use anyhow::{Result, ensure};
use mrcache::{AddrRange, Cache, Config, MemoryKind};
use test_registrar::Numbering;
use testkit::{FailingHeap, with_each_allocation_failing};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

fn standin(vendor: Vendor) -> Result<StandIn> {
    let standin = vendor.load().and_then(StandIn::of);
    standin.map_or_else(|| skip("needs a stand-in driver"), Ok)
}

/// The driver, and memory on its device. It takes nothing from our heap.
fn start(vendor: Vendor) -> (Gpu, usize) {
    let gpu = Gpu::open(vendor).unwrap();
    let addr = gpu.alloc(LARGE).unwrap();
    (gpu, addr)
}

/// What cannot be classified or tracked is served uncached, and the next request is cached.
pub fn first_request(vendor: Vendor) -> Result<()> {
    standin(vendor)?;
    // Under either, the address would be cached if it passed for host memory.
    let options = format!("monitors=manual+{},background=off", vendor.name());
    let named = Config::default().with_options(&options)?;
    for config in [Config::default().with_options("background=off")?, named] {
        let config = std::cell::Cell::new(Some(config));
        let attempt = || {
            let (gpu, addr) = start(vendor);
            let cache = Cache::new(Numbering::default(), config.take()?).ok()?;
            let handle = cache.acquire_addr(addr, LARGE, ACCESS);
            Some((gpu, addr, cache, handle))
        };
        let count = with_each_allocation_failing(attempt, |opened| {
            let Some((gpu, addr, cache, first)) = opened else { return };
            let first = first.unwrap();
            match first.location().kind {
                MemoryKind::Cuda => assert!(gpu.has_sync_memops(addr).unwrap()),
                kind => assert!(kind == vendor.kind() || first.uncached().is_some()),
            }
            let second = cache.acquire_addr(addr, LARGE, ACCESS).unwrap();
            assert_eq!((second.uncached(), second.location().kind), (None, vendor.kind()));
            gpu.free(addr).unwrap();
            cache.reclaim().unwrap();
            assert!(second.is_retired(), "the free was not noticed");
        });
        ensure!(count >= 4, "only {count} allocations were failed");
    }
    Ok(())
}

pub fn errors(vendor: Vendor) -> Result<()> {
    let (standin, monitor) = (standin(vendor)?, vendor.device_monitor());
    let attempt = || {
        let (_, addr) = start(vendor);
        let allocation = monitor.classify(addr).ok()??;
        let mut on_host = allocation;
        on_host.kind = MemoryKind::PinnedHost;
        let outside = monitor.export(&allocation, AddrRange::ALL).is_err();
        let of_host = monitor.export(&on_host, allocation.range).is_err();
        (standin.fail)(31337);
        let failed = monitor.classify(addr).is_err() && !monitor.is_current(&allocation);
        (standin.fail)(0);
        Some(outside && of_host && failed)
    };
    with_each_allocation_failing(attempt, |were_refused| {
        assert_ne!(were_refused, Some(false));
        assert_eq!(attempt(), Some(true));
    });
    Ok(())
}

pub fn absence(vendor: Vendor) -> Result<()> {
    ensure!(Gpu::open(vendor).is_err(), "there is a GPU after all");
    let ask = || vendor.device_monitor().classify(0x1000);
    with_each_allocation_failing(ask, |answer| {
        let (said, with_memory) = (answer.unwrap_err(), ask().unwrap_err());
        assert!(said == with_memory || said.to_string().contains("memory"), "{said}");
    });
    Ok(())
}
