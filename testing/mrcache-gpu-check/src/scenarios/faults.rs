//! Drivers that shut down, or fail.

use crate::rig::{ACCESS, Handle, LARGE, Rig, SMALL, same};
use crate::vendor::Vendor;
use anyhow::{Context, Result, ensure};
use mrcache::{AcquireOptions, MemoryKind};
use std::sync::Mutex;

/// The program's exit handler is older than the driver's, and so runs after it. A monitor's
/// sweeps go on meanwhile, from the cache's thread and from one of the program's.
pub fn use_after_exit(vendor: Vendor) -> Result<()> {
    static LEFT: Mutex<Option<(Rig, Handle)>> = Mutex::new(None);
    fn clean_up() -> Result<()> {
        let (rig, held) = LEFT.lock().expect("no holder panics").take().context("no cache")?;
        rig.expect_host_caching()?;
        rig.cache.reclaim()?;
        drop(held);
        rig.cache.flush()?;
        ensure!(rig.cache.registrar().live().is_empty(), "something stays registered");
        Ok(())
    }
    extern "C" fn at_exit() {
        if let Err(error) = clean_up() {
            println!("{error:#}");
            // SAFETY: no preconditions.
            unsafe { libc::_exit(1) };
        }
    }
    // SAFETY: there is no other thread yet, and the handler is the program's own.
    unsafe {
        std::env::set_var("STANDIN_SLOW_EXIT", "1");
        ensure!(libc::atexit(at_exit) == 0, "cannot add an exit handler");
    }
    let rig = Rig::new(vendor, "background=on")?;
    rig.alloc_cached(LARGE)?;
    let held = rig.cached(rig.gpu().alloc(LARGE)?, LARGE)?;
    *LEFT.lock().expect("no holder panics") = Some((rig, held));
    std::thread::spawn(move || {
        loop {
            vendor.device_monitor().sweep();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    Ok(())
}

pub fn shutdown(rig: &Rig) -> Result<()> {
    let standin = rig.standin()?;
    let (addr, idle) = rig.alloc_cached(LARGE)?;
    let held = rig.cached(rig.gpu().alloc(LARGE)?, LARGE)?;
    (standin.shut_down)();
    rig.cache.reclaim()?;
    ensure!(!rig.is_live(idle), "the driver's memory stays registered");
    ensure!(held.is_retired() && rig.is_live(held.key().serial), "a held entry must just retire");
    let error = rig.device_error(addr)?;
    ensure!(error.contains("shut down"), "the error is: {error}");
    rig.expect_host_caching().map(drop)
}

pub fn unknown_code(rig: &Rig) -> Result<()> {
    const CODE: i32 = 31337;
    let standin = rig.standin()?;
    let (addr, old) = rig.alloc_cached(LARGE)?;
    let host = rig.expect_host_caching()?;
    (standin.fail)(CODE);

    let handle = rig.try_acquire(addr, LARGE)?;
    ensure!(handle.key().serial != old, "a hit was served though its ID could not be checked");
    ensure!(handle.uncached().is_some(), "memory of an unknown kind was cached");
    for error in [rig.device_error(addr)?, mrcache::classify(addr).unwrap_err().to_string()] {
        ensure!(error.contains(&CODE.to_string()), "the error is: {error}");
    }
    let again = rig.try_acquire(host.range().start(), SMALL)?;
    same(host, &again)?;

    (standin.fail)(0);
    rig.cached(addr, LARGE).map(drop)
}

/// The monitors' own system calls. A real driver would need them too.
pub fn denied_calls(rig: &Rig) -> Result<()> {
    let (standin, monitor) = (rig.standin()?, rig.vendor.device_monitor());
    let addr = rig.gpu().alloc(LARGE)?;
    let allocation = monitor.classify(addr)?.context("the driver does not know its memory")?;
    let exports = || monitor.export(&allocation, allocation.range).map(std::mem::forget).is_ok();
    let exported = exports();
    for call in [libc::SYS_fcntl, libc::SYS_nanosleep, libc::SYS_openat, libc::SYS_statx] {
        testkit::deny(call, libc::EPERM);
    }
    ensure!(exports() == exported, "exporting a dma-buf depends on a denied call");
    monitor.watch_allocation(&allocation)?;
    ensure!(monitor.is_current(&allocation), "a live allocation was taken for freed");
    (standin.shut_down)();
    ensure!(!monitor.is_current(&allocation), "STALE: the driver has shut down");
    Ok(())
}

pub fn no_dma_buf(rig: &Rig) -> Result<()> {
    (rig.standin()?.lack_dma_buf)();
    let handle = rig.cached(rig.gpu().alloc(LARGE)?, LARGE)?;
    let why = handle.key().no_dma_buf.as_ref().context("there was a dma-buf")?;
    ensure!(why.contains("open kernel modules"), "the error is: {why}");
    Ok(())
}

pub fn host_hit(rig: &Rig) -> Result<()> {
    let calls = rig.standin()?.calls;
    rig.alloc_cached(LARGE)?;
    let (host, other) = (rig.expect_host_caching()?, vec![1u8; LARGE]);
    let before = calls();
    let again = rig.try_acquire(host.range().start(), SMALL)?;
    same(host, &again)?;
    ensure!(calls() == before, "a hit on host memory called the driver");
    let stated = AcquireOptions::new().kind(MemoryKind::Host);
    drop(rig.cache.acquire_with(other.as_ptr() as usize, LARGE, ACCESS, stated)?);
    ensure!(calls() == before, "a miss on what is stated to be host memory called the driver");
    Ok(())
}
