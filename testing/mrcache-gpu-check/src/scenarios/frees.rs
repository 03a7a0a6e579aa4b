//! Allocations that end, and addresses that come back.

use crate::rig::{ACCESS, LARGE, MIB, Rig, SMALL, skip};
use anyhow::{Result, ensure};
use monitor_core::{AddrRange, Cause, Event, Subscription, manual, subscribe, wait_for_delivery};
use mrcache::{AcquireOptions, reclaim_freed};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};

/// Frees a cached allocation, and asks for part of the next one at its address.
fn reuse(rig: &Rig, old_len: usize, new_len: usize, offset: usize) -> Result<()> {
    let (addr, old) = rig.alloc_cached(old_len)?;
    rig.gpu().free(addr)?;
    rig.alloc_at(addr, new_len)?;
    let new = rig.cached(addr + offset, SMALL)?;
    let (range, whole) = (new.range(), AddrRange::saturating(addr, new_len));
    ensure!(whole.contains(range), "{range} reaches out of {whole}");
    rig.cache.reclaim()?;
    ensure!(!rig.is_live(old), "the freed allocation stays registered");
    ensure!(!new.is_retired(), "the old allocation's end retired the new one's entry");
    rig.gpu().free(addr)
}

pub fn same_size(rig: &Rig) -> Result<()> {
    [LARGE, SMALL, LARGE].into_iter().try_for_each(|len| reuse(rig, len, len, 0))
}

pub fn other_size(rig: &Rig) -> Result<()> {
    reuse(rig, 2 * LARGE, LARGE, MIB)?;
    reuse(rig, LARGE, 2 * LARGE, MIB)?;
    // Beyond the old entry, so that no hit discovers that it is stale.
    reuse(rig, LARGE, 2 * LARGE, LARGE + MIB)
}

pub fn while_held(rig: &Rig) -> Result<()> {
    let addr = rig.gpu().alloc(LARGE)?;
    let held = rig.cached(addr, LARGE)?;
    let old = held.key().serial;
    rig.gpu().free(addr)?;
    rig.alloc_at(addr, LARGE)?;
    let new = rig.cached(addr, LARGE)?.key().serial;
    rig.cache.reclaim()?;
    ensure!(held.is_retired(), "the old entry is not retired");
    ensure!(rig.is_live(old), "a held registration was ended");
    drop(held);
    rig.await_unpin(old)?;
    ensure!(rig.is_live(new), "the new registration went with the old");
    Ok(())
}

pub fn destroyed_context(rig: &Rig) -> Result<()> {
    let ((first, _), (second, idle)) = (rig.alloc_cached(LARGE)?, rig.alloc_cached(LARGE)?);
    rig.gpu().reset()?;
    if rig.gpu().buffer_id(second).is_ok() {
        return skip("this driver keeps its allocations through a reset");
    }
    rig.alloc_at(first, LARGE)?;
    rig.cached(first, LARGE)?;
    rig.cache.reclaim()?;
    ensure!(!rig.is_live(idle), "the old context's memory stays registered");
    Ok(())
}

pub fn idle_entry(rig: &Rig) -> Result<()> {
    let (_, kept) = rig.alloc_cached(LARGE)?;
    for _ in 0..3 {
        let (addr, serial) = rig.alloc_cached(LARGE)?;
        rig.gpu().free(addr)?;
        rig.await_unpin(serial)?;
    }
    ensure!(rig.is_live(kept), "a live allocation's entry was dropped");
    Ok(())
}

fn listen(range: AddrRange) -> Result<(Subscription, Receiver<Event>)> {
    let (sender, receiver) = channel();
    let subscription = subscribe(range, move |event| {
        if event.cause() == Cause::Freed {
            let _ = sender.send(event);
        }
    })?;
    Ok((subscription, receiver))
}

/// A monitor and a subscriber, with the cache left out.
pub fn subscriber(rig: &Rig) -> Result<()> {
    let (monitor, addr) = (rig.vendor.device_monitor(), rig.gpu().alloc(LARGE)?);
    let whole = AddrRange::saturating(addr, LARGE);
    let (_subscription, events) = listen(whole)?;
    let allocation = monitor.classify(addr + MIB)?.expect("it is device memory");
    monitor.watch_allocation(&allocation)?;
    monitor.sweep();
    ensure!(monitor.is_current(&allocation), "a live allocation is not current");
    wait_for_delivery()?;
    ensure!(events.try_recv().is_err(), "a live allocation was reported");

    rig.gpu().free(addr)?;
    monitor.sweep();
    wait_for_delivery()?;
    ensure!(events.try_iter().last().map(Event::range) == Some(whole), "the free was not reported");
    monitor.sweep();
    wait_for_delivery()?;
    ensure!(events.try_recv().is_err(), "every sweep reports it again");
    ensure!(!monitor.is_current(&allocation), "a freed allocation is current");
    ensure!(monitor.watch_allocation(&allocation).is_err(), "a freed allocation is watched");
    Ok(())
}

pub fn manual_report(rig: &Rig) -> Result<()> {
    let addr = rig.gpu().alloc(LARGE)?;
    let handle = rig.cached(addr, LARGE)?;
    manual::report(AddrRange::saturating(addr, LARGE));
    ensure!(handle.is_retired(), "the report did not retire the entry at once");
    // A caching allocator reports a block that the driver goes on knowing under the same ID.
    ensure!(rig.cached(addr, LARGE)?.key().serial != handle.key().serial);
    Ok(())
}

pub fn callback(rig: &Rig) -> Result<()> {
    let addr = rig.gpu().alloc(LARGE)?;
    let handles = (0..32).map(|n| rig.cached(addr + n * LARGE / 32, SMALL));
    let handles = handles.collect::<Result<Vec<_>>>()?;
    rig.gpu().free(addr)?;
    ensure!(handles.iter().all(|handle| handle.is_retired()), "hipFree returned before its event");
    Ok(())
}

/// Nothing sweeps for a cache that keeps nothing, and no watched address comes back to it.
pub fn forgets(rig: &Rig) -> Result<()> {
    const COUNT: usize = 1000;
    let (_subscription, events) = listen(AddrRange::ALL)?;
    for _ in 0..COUNT {
        let addr = rig.gpu().alloc(SMALL)?;
        drop(rig.cache.acquire_with(addr, SMALL, ACCESS, AcquireOptions::new().uncached())?);
        rig.gpu().free(addr)?;
        rig.gpu().alloc(SMALL)?;
    }
    wait_for_delivery()?;
    let remembered = COUNT - events.try_iter().count();
    ensure!(remembered < COUNT / 10, "{remembered} of {COUNT} freed allocations are remembered");
    Ok(())
}

/// An allocator frees memory in order to allocate again at once, and calls the one hook.
pub fn comes_back(rig: &Rig) -> Result<()> {
    const LEN: usize = 64 * MIB;
    let (gpu, other) = (rig.gpu(), Rig::new(rig.vendor, "background=off")?);
    let (_, kept) = rig.alloc_cached(LARGE)?;
    rig.cache.registrar().holds_dma_bufs.store(true, Relaxed);
    for (is_mapped, knows_range) in [(false, true), (false, false), (true, true), (true, false)] {
        if is_mapped && !gpu.numbers_mappings()? {
            break;
        }
        let addr = if is_mapped { gpu.map_many(1, LEN)? } else { gpu.alloc(LEN)? };
        let ours = rig.cached(addr, LEN)?;
        let (serial, pins) = (ours.key().serial, ours.key().dma_buf.is_some());
        drop(ours);
        let (others, before) = (other.cached(addr, LEN)?.key().serial, gpu.room()?);
        // PyTorch calls its hook before `cudaFree`, and after `cuMemUnmap`.
        let range = AddrRange::saturating(addr, if knows_range { LEN } else { 0 });
        let is_early = knows_range && !is_mapped;
        is_early.then(|| reclaim_freed(range)).transpose()?;
        if is_mapped {
            gpu.unmap(addr, LEN)?
        } else {
            gpu.free(addr)?
        };
        (!is_early).then(|| reclaim_freed(range)).transpose()?;
        ensure!(!rig.is_live(serial) && !other.is_live(others), "freed memory stays registered");
        ensure!(!pins || gpu.room()? > before + LEN / 2, "the driver has not got it back");
    }
    ensure!(rig.is_live(kept), "a live allocation's entry was dropped");
    Ok(())
}
