//! Before a driver runs, and where none can.

use crate::gpu::Gpu;
use crate::rig::{LARGE, Rig};
use crate::standin::StandIn;
use crate::vendor::Vendor;
use anyhow::{Context, Result, ensure};
use mrcache::{ErrorKind, UncachedReason};
use std::ffi::{c_int, c_void};
use std::sync::Barrier;

/// An address for requests that must fail before anything looks at it.
const SOMEWHERE: usize = 0x1000;

pub fn starts_no_driver(vendor: Vendor) -> Result<()> {
    let was_linked = vendor.is_loaded();
    let rig = Rig::without_driver(vendor, "monitors=auto")?;
    let host = rig.expect_host_caching()?.range().start();
    ensure!(mrcache::classify(host)?.kind.is_host(), "host memory was taken for a device's");
    ensure!(vendor.is_loaded() == was_linked, "the driver's library was loaded");

    let library = vendor.load();
    rig.expect_host_caching()?;
    let _ = vendor.monitor().start();
    let error = rig.device_error(SOMEWHERE)?;
    rig.cache.reclaim()?;
    ensure!(!vendor.device_monitor().is_in_use(), "the driver was started");
    if let Some(standin) = library.and_then(StandIn::of) {
        ensure!(!(standin.is_started)(), "the driver was started");
        ensure!(error.contains("not initialised"), "the error is: {error}");
    }
    Ok(())
}

/// The program has tried to initialise the driver, and failed.
pub fn says_what_is_missing(vendor: Vendor) -> Result<()> {
    ensure!(Gpu::open(vendor).is_err(), "there is a GPU after all");
    let rig = Rig::without_driver(vendor, "monitors=auto")?;
    rig.expect_host_caching()?;
    let error = rig.device_error(SOMEWHERE)?;
    rig.expect_host_caching()?;
    let is_loaded = vendor.is_loaded();
    let why = vendor.monitor().start().err().map(|why| why.to_string());
    if let Some(why) = &why {
        // A request loads nothing, so it cannot say why a library is missing.
        let agrees = if is_loaded { error.ends_with(why) } else { error.contains("is loaded") };
        ensure!(agrees, "the request says `{error}`, and the monitor `{why}`");
        let named = Rig::without_driver(vendor, &format!("monitors={}", vendor.name()));
        let named = named.err().context("a cache opened with a monitor that cannot start")?;
        ensure!(named.downcast::<mrcache::Error>()?.kind() == ErrorKind::MonitorUnavailable);
    }
    println!("{}", why.unwrap_or(error));
    Ok(())
}

pub fn late_driver(vendor: Vendor) -> Result<()> {
    let rig = Rig::without_driver(vendor, "monitors=auto")?;
    rig.expect_host_caching()?;
    ensure!(!rig.cache.monitors().any(|name| name == vendor.name()), "the monitor runs too early");
    let rig = rig.with(Gpu::open(vendor)?);
    let (addr, serial) = rig.alloc_cached(LARGE)?;
    ensure!(rig.cache.monitors().any(|name| name == vendor.name()), "the monitor is not listed");
    rig.gpu().free(addr)?;
    rig.await_unpin(serial)
}

/// Another thread lists the libraries, and its callback waits for a lock that the caller holds.
pub fn behind_a_lock(vendor: Vendor) -> Result<()> {
    unsafe extern "C" fn wait(_: *mut libc::dl_phdr_info, _: usize, gate: *mut c_void) -> c_int {
        // SAFETY: the thread below passes its barrier.
        let gate = unsafe { &*gate.cast::<Barrier>() };
        gate.wait();
        gate.wait();
        1
    }
    let rig = Rig::without_driver(vendor, "monitors=auto")?.with(Gpu::open(vendor)?);
    let (addr, gate) = (rig.gpu().alloc(LARGE)?, &Barrier::new(2));
    std::thread::scope(|scope| {
        let argument = || std::ptr::from_ref(gate).cast_mut().cast();
        // SAFETY: the callback matches its argument.
        scope.spawn(move || unsafe { libc::dl_iterate_phdr(Some(wait), argument()) });
        gate.wait();
        let cached = rig.cached(addr, LARGE);
        gate.wait();
        cached.map(drop)
    })
}

pub fn monitor_by_name(vendor: Vendor) -> Result<()> {
    let (addr, _) =
        Rig::new(vendor, &format!("monitors={}", vendor.name()))?.alloc_cached(LARGE)?;
    let reason = Rig::new(vendor, "monitors=manual")?.acquire(addr, LARGE)?.uncached();
    let reason = reason.context("device memory was cached without its monitor")?.reason();
    ensure!(reason == UncachedReason::NoMonitor, "the reason is {reason:?}");
    Ok(())
}
