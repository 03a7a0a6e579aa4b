//! A synchronous copy has landed when it returns, so that a NIC does not read the old bytes.

use crate::rig::{ACCESS, LARGE, LONG_COPY, Rig, skip};
use anyhow::{Context, Result, ensure};
use mrcache::{AcquireOptions, ErrorKind};

/// Before 6.2, HIP has no flag or ignores it.
fn needs_flags(rig: &Rig) -> Result<()> {
    if rig.gpu().numbers_mappings()? { Ok(()) } else { skip("needs HIP 6.2") }
}

pub fn land(rig: &Rig) -> Result<()> {
    needs_flags(rig)?;
    let (gpu, half) = (rig.gpu(), LONG_COPY / 2);
    // Mapped memory comes last, since its flag covers the whole context.
    let kinds: [(&str, &dyn Fn() -> Result<usize>); 3] = [
        ("an allocation", &|| gpu.alloc(LONG_COPY)),
        ("a pool", &|| gpu.alloc_pooled(LONG_COPY)),
        ("mappings", &|| gpu.map_many(2, half)),
    ];
    for (what, allocate) in kinds {
        let (to, from) = (allocate()?, allocate()?);
        rig.acquire(to, LONG_COPY)?;
        drop(rig.cache.acquire_with(from, LONG_COPY, ACCESS, AcquireOptions::new().uncached())?);
        ensure!(gpu.copies_land(to + half, from + half, half)?, "a copy to {what} returns early");
    }
    Ok(())
}

pub fn keep_context_flags(rig: &Rig) -> Result<()> {
    const BLOCKING_SYNC: u32 = 0x04;
    const SYNC_MEMOPS: u32 = 0x80;
    let gpu = rig.gpu();
    gpu.set_context_flags(BLOCKING_SYNC)?;
    let (before, addr) = (gpu.context_flags()?, gpu.map_many(1, LARGE).or_else(skip)?);
    rig.alloc_cached(LARGE)?;
    ensure!(gpu.context_flags()? == before, "an allocation changed the whole context");
    // A progress thread has no context of its own.
    let from_elsewhere = || rig.cached(addr, LARGE).map(drop);
    std::thread::scope(|scope| scope.spawn(from_elsewhere).join().expect("it does not panic"))?;
    let after = gpu.context_flags()?;
    ensure!(after == before | SYNC_MEMOPS, "the flags {before:#x} became {after:#x}");
    Ok(())
}

/// Memory whose copies cannot be ordered is not registered at all.
pub fn unordered(rig: &Rig) -> Result<()> {
    const CODE: i32 = 31337;
    needs_flags(rig)?;
    let fail_sync = rig.standin()?.fail_sync;
    for addr in [rig.gpu().alloc(LARGE)?, rig.gpu().map_many(2, LARGE / 2)?] {
        fail_sync(CODE);
        for options in [AcquireOptions::new(), AcquireOptions::new().uncached()] {
            let served = rig.cache.acquire_with(addr, LARGE, ACCESS, options);
            let error = served.err().context("the failure was dropped")?;
            let names_it = error.to_string().contains(&CODE.to_string());
            ensure!(error.kind() == ErrorKind::Device && names_it, "the error is: {error}");
        }
        fail_sync(0);
        rig.cached(addr, LARGE)?;
    }
    Ok(())
}
