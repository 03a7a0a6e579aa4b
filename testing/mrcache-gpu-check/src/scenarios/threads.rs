//! Other threads, and other processes.

use crate::rig::{LARGE, MIB, Rig, SMALL, same};
use crate::vendor::Vendor;
use anyhow::{Result, anyhow, ensure};
use std::sync::Barrier;
use std::thread;

fn join<T>(thread: thread::ScopedJoinHandle<'_, Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread panicked"))?
}

pub fn no_current_context(rig: &Rig) -> Result<()> {
    let (gpu, (known, _)) = (rig.gpu(), rig.alloc_cached(LARGE)?);
    let (ours, fresh) = (rig.cached(known, LARGE)?, gpu.alloc(LARGE)?);
    let elsewhere = || {
        let ours = same(ours, &rig.acquire(known, LARGE)?)?;
        let why = rig.cached(fresh, LARGE)?.key().no_dma_buf.clone();
        ensure!(why.is_some() == ours.key().no_dma_buf.is_some(), "no dma-buf here: {why:?}");
        rig.expect_host_caching()?;
        rig.cache.reclaim()?;
        ensure!(!ours.is_retired(), "a sweep from here took a live allocation for freed");
        ensure!(gpu.thread_state()? == 0, "the thread was left with a context");
        Ok(())
    };
    thread::scope(|scope| join(scope.spawn(elsewhere)))
}

/// Threads hand each other addresses through the driver, while the background thread sweeps.
pub fn churn(rig: &Rig) -> Result<()> {
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        rig.gpu().use_device(0)?;
        for _ in 0..500 {
            let len = [SMALL, 3 * SMALL, MIB, LARGE][random.usize(..4)];
            let addr = rig.gpu().alloc(len)?;
            let mut held = Vec::new();
            for _ in 0..4 {
                let offset = random.usize(..len);
                held.push(rig.acquire(addr + offset, random.usize(1..=len - offset))?);
                held.truncate(random.usize(..2));
            }
            rig.gpu().free(addr)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        [1, 2, 3, 4].map(|seed| scope.spawn(move || work(seed))).into_iter().try_for_each(join)
    })?;
    let left: Vec<u64> = rig.cache.registrar().live().iter().copied().collect();
    ensure!(rig.cache.counters().hits > 0, "nothing was cached");
    left.into_iter().try_for_each(|serial| rig.await_unpin(serial))
}

/// As [`churn`], while entries are evicted all the time.
pub fn churn_at_limit(vendor: Vendor) -> Result<()> {
    churn(&Rig::new(vendor, "background=on,max_entries=2")?)
}

/// Threads miss on the same new allocation at the same moment.
pub fn shared_allocation(rig: &Rig) -> Result<()> {
    for _ in 0..100 {
        let (addr, start) = (rig.gpu().alloc(LARGE)?, &Barrier::new(4));
        let work = move |n: usize| {
            start.wait();
            (0..4).try_for_each(|step| rig.acquire(addr + (n + step) % 3 * MIB, 2 * MIB).map(drop))
        };
        thread::scope(|scope| {
            [0, 1, 2, 3].map(|n| scope.spawn(move || work(n))).into_iter().try_for_each(join)
        })?;
        rig.gpu().free(addr)?;
    }
    rig.cache.reclaim()?;
    ensure!(rig.cache.registrar().live().is_empty(), "freed memory stays registered");
    Ok(())
}

/// A driver is of no use in the child, and may hang there. A stand-in aborts if it is called.
pub fn fork(rig: &Rig) -> Result<()> {
    let (addr, _) = rig.alloc_cached(LARGE)?;
    let held = rig.cached(addr, LARGE)?;
    let in_child = || {
        rig.expect_host_caching()?;
        let error = rig.device_error(addr)?;
        ensure!(error.contains("forked"), "the error is: {error}");
        rig.vendor.device_monitor().sweep();
        Ok(())
    };
    let mut status = -1;
    // SAFETY: the child uses only the cache, which is made for that, and the allocator.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(in_child().inspect_err(|error| println!("{error:#}")).is_err().into());
        }
        ensure!(child > 0 && libc::waitpid(child, &mut status, 0) == child, "cannot fork");
    }
    ensure!(status == 0, "the child ended with status {status:#x}");
    drop(held);
    rig.cached(addr, LARGE).map(drop)
}
