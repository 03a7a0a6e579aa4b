//! Findings about a driver. They fail only if they cannot be made.

use crate::gpu::Gpu;
use crate::rig::{GRANULE, LARGE, Rig, SMALL, skip};
use crate::standin::StandIn;
use crate::vendor::Vendor;
use anyhow::{Result, ensure};
use std::hint::black_box;
use std::time::Instant;

pub fn driver(vendor: Vendor) -> Result<()> {
    let gpu = Gpu::open(vendor).or_else(|why| skip(format!("no GPU ({why})")))?;
    let what = StandIn::of(gpu.library()).map_or("the real", |_| "a STAND-IN for");
    println!("{what} {}, version {}, devices: {}", gpu.library(), gpu.version()?, gpu.devices()?);
    ensure!(vendor.device_monitor().is_in_use(), "the monitor does not see the driver");
    Ok(vendor.monitor().start()?)
}

/// What a hit costs on each kind of memory: its time and, on a stand-in, its calls to the driver.
pub fn hit_time(rig: &Rig) -> Result<()> {
    const HITS: u32 = 1000;
    let report = |what: &str, addr, len| {
        let calls = || rig.standin().map(|standin| (standin.calls)());
        let (misses, before) = (rig.cache.counters().misses, calls());
        let best_of_five = (0..5).try_fold(f64::MAX, |best, _| {
            let started = Instant::now();
            (0..HITS).try_for_each(|_| rig.try_acquire(black_box(addr), len).map(drop))?;
            anyhow::Ok(best.min(started.elapsed().as_nanos() as f64 / f64::from(HITS)))
        })?;
        ensure!(rig.cache.counters().misses == misses, "not all were hits");
        let calls = before.and_then(|before| Ok((calls()? - before) / u64::from(5 * HITS)));
        let calls = calls.map(|calls| format!(", driver calls: {calls}")).unwrap_or_default();
        println!("{what}: {best_of_five:.0} ns{calls}");
        Ok(())
    };
    report("host memory", rig.expect_host_caching()?.range().start(), SMALL)?;
    report("an allocation", rig.alloc_cached(LARGE)?.0, SMALL)?;
    for (what, count) in [("1 mapping", 1), ("100 mappings", 100)] {
        let addr = rig.gpu().map_many(count, GRANULE).or_else(skip)?;
        if rig.acquire(addr, count * GRANULE)?.uncached().is_none() {
            report(what, addr, count * GRANULE)?;
        }
    }
    Ok(())
}
