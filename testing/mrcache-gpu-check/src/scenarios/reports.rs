//! Findings about a driver. They fail only if they cannot be made.

use crate::gpu::Gpu;
use crate::rig::{LARGE, Rig, SMALL, skip};
use crate::standin::StandIn;
use crate::vendor::Vendor;
use anyhow::{Context, Result, ensure};
use monitor_core::Allocation;
use std::hint::black_box;
use std::time::Instant;

pub fn driver(vendor: Vendor) -> Result<()> {
    let gpu = Gpu::open(vendor).or_else(|why| skip(format!("no GPU ({why})")))?;
    let what = StandIn::of(gpu.library()).map_or("the real", |_| "a STAND-IN for");
    println!("{what} {}, devices: {}", gpu.library(), gpu.devices()?);
    ensure!(vendor.device_monitor().is_in_use(), "the monitor does not see the driver");
    Ok(vendor.monitor().start()?)
}

pub fn hit_time(rig: &Rig) -> Result<()> {
    const HITS: u32 = 20_000;
    let (device, _) = rig.alloc_cached(LARGE)?;
    let host = rig.expect_host_caching()?.range().start();
    let misses = rig.cache.counters().misses;
    let best_of_five = |addr| {
        (0..5).try_fold(f64::MAX, |best, _| {
            let started = Instant::now();
            (0..HITS).try_for_each(|_| rig.try_acquire(black_box(addr), SMALL).map(drop))?;
            anyhow::Ok(best.min(started.elapsed().as_nanos() as f64 / f64::from(HITS)))
        })
    };
    let (device, host) = (best_of_five(device)?, best_of_five(host)?);
    ensure!(rig.cache.counters().misses == misses, "not all were hits");
    println!("acquire and release: {device:.0} ns on the device, {host:.0} ns on the host");
    Ok(())
}

fn describe(rig: &Rig, addr: usize) -> Result<Allocation> {
    rig.vendor.device_monitor().classify(addr)?.context("the driver does not know the memory")
}

fn say_if_caught(rig: &Rig, old: &Allocation, what: &str) {
    let is_missed = rig.vendor.device_monitor().is_current(old);
    println!("the ID check {} {what}", if is_missed { "MISSES" } else { "catches" });
}

pub fn remapping(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu();
    let addr = gpu.reserve(LARGE).or_else(skip)?;
    gpu.map(addr, LARGE).or_else(skip)?;
    let old = describe(rig, addr)?;
    gpu.unmap(addr, LARGE)?;
    gpu.map(addr, LARGE)?;
    say_if_caught(rig, &old, "new memory mapped at the same address");
    Ok(())
}

pub fn pool_reuse(rig: &Rig) -> Result<()> {
    let addr = rig.gpu().alloc_pooled(LARGE).or_else(skip)?;
    let old = describe(rig, addr)?;
    rig.gpu().free_pooled(addr)?;
    if rig.gpu().alloc_pooled(LARGE)? != addr {
        return skip("the pool did not hand the address out again");
    }
    say_if_caught(rig, &old, "an address that a trimmed pool hands out again");
    Ok(())
}
