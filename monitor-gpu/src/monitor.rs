//! The monitor over any vendor's driver.

use crate::binding::Binding;
use crate::search::Search;
use crate::watched::Watched;
use crate::{Driver, mappings, refusal};
use monitor_core::{
    AddrRange, Allocation, DeviceMonitor, DmaBuf, MemoryKind, Monitor, Refusal, Role, Unwatchable,
};
use mrcache_process::gate::{self, Pass};
use mrcache_process::{PerProcess, keep_library_loaded, with_stack_room};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const NO_MEMORY: Unwatchable = Unwatchable::new("there is no memory to track the GPU allocation");
const NO_HANDLER: Unwatchable = Unwatchable::new(
    "the GPU monitor cannot add its exit handler during a fork, or without memory",
);
const UNORDERED: Unwatchable =
    Unwatchable::new("the GPU driver cannot make its copies synchronous");

/// The monitor of one vendor's allocations. It lives in a `static`.
pub struct GpuMonitor<D: 'static> {
    binding: Binding<D>,
    watched: PerProcess<Watched>,
    has_exit_handler: AtomicBool,
}

impl<D: Driver> GpuMonitor<D> {
    /// A monitor of the driver that `search` finds.
    pub const fn new(search: &'static Search<D>) -> Self {
        Self {
            binding: Binding::new(search),
            watched: PerProcess::new(),
            has_exit_handler: AtomicBool::new(false),
        }
    }

    #[inline]
    fn exists(&self, allocation: &Allocation) -> bool {
        self.binding.known_to_have_run().is_some_and(|driver| {
            if allocation.is_mapped {
                mappings::is_intact(driver, allocation)
            } else {
                driver.buffer_id(allocation.range.start()) == Some(allocation.id)
            }
        })
    }

    /// Reports the watched allocations in `range` that have gone, and says whether there were any.
    fn sweep_in(&self, range: AddrRange) -> bool {
        // HIP destroys its tables in static destructors, so an exit must wait for the call.
        let has_gone =
            |it: &Allocation| Pass::unless_exiting().is_some_and(|_pass| !self.exists(it));
        self.watched.peek().is_some_and(|watched| watched.sweep(range, has_gone))
    }
}

impl<D: Driver> Monitor for GpuMonitor<D> {
    fn name(&self) -> &'static str {
        D::NAME
    }

    fn start(&self) -> Result<(), Refusal> {
        // A child's cache must open again for its host memory, though the GPU is out of reach.
        if self.binding.is_inherited() {
            return Ok(());
        }
        with_stack_room(|| self.binding.search.load())?;
        self.binding.running_or_idle().map(drop)
    }

    fn watch(&self, _range: AddrRange, _role: Role) -> Result<(), Unwatchable> {
        Err(Unwatchable::new("a GPU monitor does not watch host memory"))
    }

    fn as_device(&self) -> Option<&dyn DeviceMonitor> {
        Some(self)
    }
}

impl<D: Driver> DeviceMonitor for GpuMonitor<D> {
    fn kind(&self) -> MemoryKind {
        D::KIND
    }

    fn prepare(&self) {
        self.binding.search.prepare();
    }

    fn is_in_use(&self) -> bool {
        self.binding.is_in_use()
    }

    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
        self.binding.running()?.classify(addr)
    }

    fn classify_range(&self, range: AddrRange) -> Result<Option<Allocation>, Refusal> {
        mappings::cover(self.binding.running()?, range)
    }

    fn reservation(&self, allocation: &Allocation) -> AddrRange {
        let driver = self.binding.known_to_have_run().filter(|_| allocation.is_mapped);
        driver.map_or(allocation.range, |driver| driver.reservation(allocation.range.start()))
    }

    fn order_copies(&self, range: AddrRange) -> Result<(), Refusal> {
        let driver = self.binding.running()?;
        mappings::touched(driver, range).try_for_each(|part| match part? {
            part if part.kind == D::KIND => driver.order_copies(&part),
            // Whether managed memory takes the flag depends on where its pages are.
            part if part.kind == MemoryKind::Managed => driver.order_copies(&part).or(Ok(())),
            _ => Ok(()),
        })
    }

    fn obstacle(&self, allocation: &Allocation) -> Option<&'static str> {
        let driver = self.binding.running().ok()?;
        let mut parts = mappings::touched(driver, allocation.range).flatten();
        parts.find_map(|part| driver.obstacle(part.range.start()))
    }

    fn watch_allocation(&self, allocation: &Allocation) -> Result<(), Unwatchable> {
        if self.watched.peek().is_some_and(|watched| watched.contains(allocation)) {
            return Ok(());
        }
        let driver = self
            .binding
            .running()
            .map_err(|_| Unwatchable::new("the GPU driver is not running"))?;
        keep_library_loaded().map_err(|_| NO_MEMORY)?;
        // A registration of managed memory follows its pages, so all that counts is its ID.
        if allocation.kind != MemoryKind::Managed {
            // A cache has done this already, but a caller without one need not have.
            driver.order_copies(allocation).map_err(|_| UNORDERED)?;
            if !allocation.is_mapped {
                driver.vouch(allocation)?;
            }
        }
        let watched = self.watched.get().map_err(|_| NO_MEMORY)?;
        if !self.has_exit_handler.load(Relaxed) {
            // The driver runs by now, so this handler comes before its destructors. Racing callers
            // add it twice, which is harmless.
            gate::add_exit_handler().then_some(()).ok_or(NO_HANDLER)?;
            self.has_exit_handler.store(true, Relaxed);
        }
        // A description that is out of date must not displace the address's present owner.
        if !self.exists(allocation) {
            return Err(Unwatchable::new("the GPU allocation has been freed"));
        }
        let inserted = if allocation.is_mapped {
            mappings::parts(driver, allocation).try_for_each(|part| watched.insert(&part))
        } else {
            watched.insert(allocation)
        };
        inserted.map_err(|_| NO_MEMORY)?;
        if watched.is_due() {
            self.sweep();
        }
        Ok(())
    }

    fn is_current(&self, allocation: &Allocation) -> bool {
        let exists = self.exists(allocation);
        // Reporting only the mappings that have gone spares the entries on the rest of a run.
        if !(exists || allocation.is_mapped && self.sweep_in(allocation.range)) {
            self.watched.peek().unwrap_or(&Watched::default()).report_gone(allocation);
        }
        exists
    }

    fn is_current_in(&self, allocation: &Allocation, range: AddrRange) -> bool {
        let known = self.binding.known_to_have_run().zip(self.watched.peek());
        let is_part = allocation.mappings > 1 && !range.contains(allocation.range);
        let Some((driver, watched)) = known.filter(|_| is_part) else {
            return self.is_current(allocation);
        };
        let mut next = range.start();
        while next < range.end() {
            let mapping = watched.containing(next).map(|it| (it.range, it.id));
            match mapping.filter(|then| driver.mapping(next) == Some(*then)) {
                Some((mapping, _)) => next = mapping.end(),
                None => return self.is_current(allocation),
            }
        }
        true
    }

    fn sweep(&self) {
        self.sweep_in(AddrRange::ALL);
    }

    fn export(&self, allocation: &Allocation, range: AddrRange) -> Result<DmaBuf, Refusal> {
        if allocation.kind != D::KIND {
            let kind = allocation.kind;
            return Err(refusal!("{kind} memory is not exported as a dma-buf"));
        }
        let starts_inside = allocation.range.contains(AddrRange::saturating(range.start(), 1));
        if range.is_empty() || !starts_inside || !allocation.range.to_pages().contains(range) {
            let whole = allocation.range;
            return Err(refusal!(
                "a dma-buf covers part of one allocation, and {range} is no part of {whole}"
            ));
        }
        self.binding.running()?.export(allocation, range)
    }
}
