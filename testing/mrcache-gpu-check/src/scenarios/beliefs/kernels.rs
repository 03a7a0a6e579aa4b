//! How the monitors get on with CUDA kernels.

use super::{needs, shown};
use crate::gpu::Gpu;
use crate::rig::{LARGE, MIB, Rig, skip};
use crate::standin::StandIn;
use anyhow::{Result, ensure};
use monitor_core::{AddrRange, Role};
use std::thread;
use std::time::{Duration, Instant};

const READS_PAGEABLE_MEMORY: u32 = 88;
const USES_HOST_PAGE_TABLES: u32 = 100;

pub fn needs_hmm(gpu: &Gpu) -> Result<()> {
    StandIn::of(gpu.library()).inspect(|standin| (standin.use_hmm)());
    let is_pageable = gpu.device_has(READS_PAGEABLE_MEMORY)?;
    needs(is_pageable && !gpu.device_has(USES_HOST_PAGE_TABLES)?, "HMM")
}

/// A kernel can touch `malloc` memory through HMM, unless userfaultfd watches its mapping.
pub fn hmm_refuses(gpu: &Gpu) -> Result<()> {
    for file in ["/proc/driver/nvidia/version", "/sys/module/nvidia_uvm/parameters/uvm_disable_hmm"]
    {
        let text = std::fs::read_to_string(file).unwrap_or_else(|error| error.to_string());
        println!("{file}: {}", text.lines().next().unwrap_or_default());
    }
    needs_hmm(gpu)?;
    let (kernel, buffer) = (gpu.load_kernel()?, Vec::leak(vec![2u8; 16 * MIB]).as_ptr() as usize);
    let touch = |what, byte| {
        shown(what, gpu.launch(kernel, byte, Duration::ZERO).and_then(|()| gpu.synchronize()))
    };
    touch("touching memory that is not watched", buffer + MIB)?;
    // The monitor would refuse for the very reason that is on trial.
    mrcache_process::note_hmm(false);
    monitor_uffd::MONITOR.start().or_else(skip)?;
    let watched = AddrRange::saturating(buffer + 8 * MIB, LARGE).to_pages();
    monitor_uffd::MONITOR.watch(watched, Role::Sole).or_else(skip)?;
    ensure!(touch("touching memory that is", buffer + 10 * MIB).is_err(), "HMM took it");
    Ok(())
}

/// A miss, a hit and a sweep leave a capture as it was.
pub fn capture(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu.vendor, "background=off")?;
    let (allocation, mapped) = (gpu.alloc(LARGE)?, gpu.map_many(2, LARGE).or_else(skip)?);
    gpu.while_capturing(|| Ok(()))?;
    let acquire = |what, addr, len| {
        let body = || rig.cached(addr, len).and_then(|_| Ok(rig.cache.reclaim()?));
        shown(what, gpu.while_capturing(body))
    };
    acquire("an allocation", allocation, LARGE).and(acquire("mappings", mapped, 2 * LARGE))
}

/// A kernel may be waiting for the very transfer that is being set up, and the program may be
/// waiting for the kernel inside the driver. A request that waited for either would never end.
pub fn busy_context(gpu: &Gpu) -> Result<()> {
    const KERNEL_TIME: Duration = Duration::from_millis(400);
    let (kernel, byte) = (gpu.load_kernel()?, gpu.alloc(LARGE)?);
    let rig = Rig::new(gpu.vendor, "background=off")?;
    let waits: [(&str, &(dyn Fn() -> Result<()> + Sync)); 2] = [
        ("in cuStreamSynchronize", &|| gpu.synchronize()),
        ("in cuLaunchKernel", &|| {
            (0..4096).try_for_each(|_| gpu.launch(kernel, byte, Duration::ZERO))
        }),
    ];
    let mut longest = Duration::ZERO;
    for (waiting, wait) in waits {
        let (allocation, mapped) = (gpu.alloc(LARGE)?, gpu.map_many(2, LARGE).or_else(skip)?);
        let flagged = gpu.map_many(1, LARGE)?;
        gpu.set_context_flags(0)?;
        for (what, addr) in
            [("an allocation", allocation), ("the first mapping", mapped), ("another", flagged)]
        {
            gpu.launch(kernel, byte, KERNEL_TIME)?;
            let took = thread::scope(|scope| {
                scope.spawn(|| gpu.use_device(0).and_then(|()| wait()));
                thread::sleep(KERNEL_TIME / 4);
                let started = Instant::now();
                rig.cached(addr, LARGE).map(|_| started.elapsed())
            })?;
            println!("a miss and a hit on {what}, beside a thread {waiting}: {took:.1?}");
            longest = longest.max(took);
            gpu.synchronize()?;
        }
    }
    ensure!(longest < KERNEL_TIME / 2, "a request waited for a kernel");
    Ok(())
}
