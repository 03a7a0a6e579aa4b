//! Many small requests in one allocation or one run of mappings, as a model's tensors are.

use super::mapped::segments;
use crate::rig::{GRANULE, LARGE, MIB, Rig, SMALL, skip};
use crate::standin::Unlisted;
use crate::vendor::Vendor;
use anyhow::{Result, ensure};
use mrcache::{Access, AddrRange, Capabilities};
use std::sync::atomic::Ordering::Relaxed;

const TENSORS: usize = 10_000;

/// Sends `count` tensors that fill `len` bytes, in no order, and says how many registrations it took.
fn send(rig: &Rig, addr: usize, len: usize, count: usize) -> Result<u64> {
    let (before, each) = (rig.cache.registrar().next_serial(), len / count);
    let mut tensors: Vec<_> = (0..count).map(|n| addr + n * each).collect();
    fastrand::Rng::with_seed(28).shuffle(&mut tensors);
    tensors.into_iter().try_for_each(|tensor| rig.try_acquire(tensor, each).map(drop))?;
    Ok(rig.cache.registrar().next_serial() - before)
}

pub fn take_dma_buf_route(rig: &Rig) -> Result<()> {
    rig.gpu().export(segments(rig, 1)?, GRANULE).or_else(skip)?;
    rig.cache.registrar().uses_dma_bufs.store(true, Relaxed);
    Ok(())
}

pub fn of_allocations(rig: &Rig) -> Result<()> {
    for len in [64 * MIB, 3 * MIB + SMALL] {
        let made = send(rig, rig.gpu().alloc(len)?, len, TENSORS)?;
        ensure!(made == 1, "the slices of {len} bytes took {made} registrations");
    }
    Ok(())
}

/// A peer gets no more pages than were asked for, unless the registrar or a setting allows it.
pub fn remote_rights(vendor: Vendor) -> Result<()> {
    let (silent, wide) = (Capabilities::new(), Capabilities::new().wide_remote_rights());
    for (declared, setting, widens_local, widens_remote) in [
        (silent, "auto", true, false),
        (wide, "auto", true, true),
        (silent, "on", true, true),
        (wide, "local", true, false),
        (wide, "off", false, false),
    ] {
        let options = format!("whole_allocations={setting}");
        let rig = Rig::declaring(vendor, &options, declared.nested_rights())?;
        let addr = rig.gpu().alloc(LARGE)?;
        let range_for = |offset, access| {
            rig.cache.acquire_addr(addr + offset, SMALL, access).map(|handle| handle.range())
        };
        // Each kind of entry is there when the other is made, and must not lend it its bytes.
        for (offset, access, is_wide) in [
            (MIB, Access::REMOTE_READ, widens_remote),
            (2 * MIB, Access::LOCAL_WRITE, widens_local),
            (3 * MIB, Access::REMOTE_READ, widens_remote),
        ] {
            let pages = AddrRange::saturating(addr + offset, SMALL).to_pages();
            let expected = if is_wide { AddrRange::saturating(addr, LARGE) } else { pages };
            let range = range_for(offset, access)?;
            ensure!(range == expected, "under {options}, {access:?} was given {range}");
        }
    }
    Ok(())
}

/// Slices are served and cached where their allocation does not fit, and nothing is evicted for it.
pub fn without_room(vendor: Vendor) -> Result<()> {
    const ROOM: usize = 12 * MIB;
    let silent = Capabilities::new();
    for (what, options, declared, window) in [
        ("BAR1", "", silent, ROOM),
        ("max_bytes", "max_bytes=12M", silent, 0),
        ("the largest registration", "", silent.largest_registration(2 * LARGE), 0),
    ] {
        let rig = Rig::declaring(vendor, options, declared)?;
        rig.cache.registrar().window.store(window, Relaxed);
        let ((_, idle), addr) = (rig.alloc_cached(LARGE)?, rig.gpu().alloc(ROOM)?);
        let made = [0, 1].map(|_| send(&rig, addr, LARGE, 64).ok());
        ensure!(made == [Some(64), Some(0)], "beyond {what}, two rounds took {made:?}");
        ensure!(rig.is_live(idle), "beyond {what}, an entry was evicted");
        let refusals = rig.cache.registrar().refusals.load(Relaxed);
        ensure!(refusals <= 7, "the whole allocation was offered {refusals} times");
    }
    Ok(())
}

/// One dma-buf has a whole run, and nothing of the reservations beside it.
pub fn of_a_run(rig: &Rig) -> Result<()> {
    const COUNT: usize = 32;
    take_dma_buf_route(rig)?;
    let (addr, _after) = (segments(rig, COUNT)?, segments(rig, 1)?);
    let made = send(rig, addr, COUNT * GRANULE, TENSORS)?;
    let range = rig.acquire(addr, SMALL)?.range();
    ensure!(made == 1, "the slices took {made} registrations");
    ensure!(range == AddrRange::saturating(addr, COUNT * GRANULE), "the entry is {range}");
    for replaced in (0..COUNT).step_by(7).map(|n| addr + n * GRANULE) {
        let old = rig.cached(replaced, SMALL)?.key().serial;
        rig.gpu().remap(replaced, GRANULE)?;
        // Another cache, which is the first to see the new mapping, must not make it pass for the old.
        if replaced != addr {
            Rig::new(rig.vendor, "background=off")?.acquire(replaced, SMALL)?;
        }
        ensure!(rig.acquire(replaced, SMALL)?.key().serial > old, "STALE: the mapping is new");
    }
    Ok(())
}

/// A run that grows by one mapping at a time is not registered again each time.
pub fn of_a_growing_run(rig: &Rig) -> Result<()> {
    const COUNT: usize = 32;
    take_dma_buf_route(rig)?;
    let addr = rig.gpu().reserve(COUNT * GRANULE)?;
    for mapping in (0..COUNT).map(|n| addr + n * GRANULE) {
        rig.gpu().map(mapping, GRANULE)?;
        let range = rig.cached(mapping, SMALL)?.range();
        ensure!(range == AddrRange::saturating(mapping, GRANULE), "the entry is {range}");
    }
    Ok(())
}

/// No registration of peer memory depends on a mapping that its request does not touch.
pub fn of_peer_memory(rig: &Rig) -> Result<()> {
    const COUNT: usize = 16;
    let addr = segments(rig, COUNT)?;
    // One for each mapping, and one for each tensor that lies across two.
    let made = [0, 1].map(|_| send(rig, addr, COUNT * GRANULE, TENSORS).ok());
    ensure!(made[0] < Some(2 * COUNT as u64) && made[1] == Some(0), "two rounds took {made:?}");
    let _all = rig.cached(addr, COUNT * GRANULE)?;
    for (first, count) in [(0, 1), (3, 2), (COUNT - 1, 1), (1, COUNT - 1)] {
        let mappings = AddrRange::saturating(addr + first * GRANULE, count * GRANULE);
        let range = rig.cached(mappings.start() + MIB, mappings.len() - MIB - SMALL)?.range();
        ensure!(range == mappings, "a request in {mappings} was given {range}");
    }
    Ok(())
}

/// The registrar learns only from its first try that it must pin by address.
pub fn after_losing_dma_buf(rig: &Rig) -> Result<()> {
    take_dma_buf_route(rig)?;
    (rig.standin()?.lack_dma_buf)();
    let addr = segments(rig, 4)? + GRANULE;
    let range = rig.cached(addr, SMALL)?.range();
    ensure!(range == AddrRange::saturating(addr, GRANULE), "the entry is {range}");
    rig.cache.reclaim()?;
    ensure!(rig.cache.registrar().live().len() == 1, "the run stays registered");
    Ok(())
}

/// On either route, a small hit asks about one mapping, and is fresh.
pub fn small_hit(vendor: Vendor) -> Result<()> {
    const COUNT: usize = 200;
    let rig = Rig::new(vendor, "background=off")?;
    let (standin, addr) = (rig.standin()?, segments(&rig, COUNT)?);
    (standin.treat_unlisted)(Unlisted::Answered);
    let (middle, elsewhere) = (addr + COUNT / 2 * GRANULE, addr + GRANULE);
    for is_dma_buf in [true, false] {
        rig.cache.flush()?;
        rig.cache.registrar().uses_dma_bufs.store(is_dma_buf, Relaxed);
        let whole = rig.cached(addr, COUNT * GRANULE)?.key().serial;
        let (old, before) = (rig.cached(middle, 4096)?.key().serial, (standin.calls)());
        rig.try_acquire(middle, 4096)?;
        let calls = (standin.calls)() - before;
        ensure!(calls == 1, "a hit made {calls} calls to the driver");
        ensure!((old == whole) == is_dma_buf, "only a dma-buf outlasts its other mappings");
        rig.gpu().remap(elsewhere, GRANULE)?;
        ensure!(rig.acquire(middle, 4096)?.key().serial == old, "another mapping cost a hit");
        rig.gpu().remap(middle, GRANULE)?;
        ensure!(rig.acquire(middle, 4096)?.key().serial > old, "STALE: the mapping is new");
    }
    Ok(())
}
