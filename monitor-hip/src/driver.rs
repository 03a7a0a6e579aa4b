//! What HIP's answers mean to a cache.

use crate::hsa;
use crate::sys::{self, Attribute::*, Hip};
use monitor_core::{AddrRange, Allocation, DmaBuf, MemoryKind, Refusal, Unwatchable};
use monitor_gpu::{Driver, Sonames, State, refusal};
use mrcache_process::Library;

/// Stands for the ID of memory that another client of HSA allocated. HIP's IDs start at 1.
const FOREIGN: u64 = 0;
/// From this version on, each `hipMemMap` makes an object with a range and an ID of its own.
const NUMBERS_MAPPINGS: (i32, i32) = (6, 2);

impl Driver for Hip {
    const NAME: &'static str = "hip";
    const KIND: MemoryKind = MemoryKind::Hip;
    const FILE_PREFIX: &'static str = "libamdhip64";
    const SONAMES: Sonames = sys::SONAMES;
    const DEVICE_FILES: &'static [&'static str] = &["/dev/kfd", "/dev/dxg"];

    fn bind(library: Library) -> Result<Self, Refusal> {
        Self::new(library)
    }

    fn state(&self) -> State {
        match self.hsa.status() {
            0 => State::Running,
            hsa::NOT_INITIALIZED => State::Idle,
            status => State::Failed(status),
        }
    }

    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
        if addr == 0 {
            return Ok(None);
        }
        let [id] = self.attributes(addr, [BufferId])?;
        if id == 0 {
            return Ok(None);
        }
        let [memory_type, managed, device] =
            self.attributes(addr, [MemoryType, IsManaged, DeviceOrdinal])?;
        let device = u32::try_from(device as i32).unwrap_or(0);
        let kind = match memory_type {
            _ if managed != 0 => MemoryKind::Managed,
            _ if memory_type == self.host_memory_type()? => MemoryKind::PinnedHost,
            _ => MemoryKind::Hip,
        };
        let mut range = self.extent(addr)?;
        if range.start() == 0 && kind == MemoryKind::Hip {
            // HIP answers for addresses that are not its own with one object that spans them all:
            // for those of HSA's other clients and, where the GPU can fault pages in, for any.
            let range = self.hsa.allocation(addr)?;
            return Ok(range.map(|range| Allocation::new(kind, device, range, FOREIGN)));
        }
        if range.start() == 0 {
            // `hipHostRegister` leaves that start unset.
            let [start] = self.attributes(addr, [RangeStart])?;
            range = AddrRange::saturating(start as usize, range.len());
        }
        match kind {
            _ if range.contains(AddrRange::saturating(addr, 1)) => {
                let mut allocation = Allocation::new(kind, device, range, id);
                allocation.is_mapped = kind == MemoryKind::Hip
                    && self.version()? >= NUMBERS_MAPPINGS
                    && self.hsa.is_mapping(addr)?
                    && self.attributes(addr, [MempoolHandle])? == [0];
                Ok(Some(allocation))
            }
            MemoryKind::PinnedHost => Ok(None),
            _ => Err(refusal!("the HIP runtime places {addr:#x} in {range}")),
        }
    }

    #[inline]
    fn buffer_id(&self, addr: usize) -> Option<u64> {
        // HIP has no error for "shut down": it would use what it has destroyed.
        if self.hsa.status() != 0 {
            return None;
        }
        let [id] = self.attributes(addr, [BufferId]).ok()?;
        (id != 0).then_some(id)
    }

    #[inline]
    fn mapping(&self, addr: usize) -> Option<(AddrRange, u64)> {
        // The ID comes first, because asking for the range of an unknown address is an error.
        let id = self.buffer_id(addr)?;
        Some((self.extent(addr).ok()?, id))
    }

    fn order_copies(&self, allocation: &Allocation) -> Result<(), Refusal> {
        // The flag would land on the one object that stands for all memory that is not HIP's.
        if allocation.id == FOREIGN {
            return Ok(());
        }
        self.sync_memops(allocation.range.start()).map_err(|why| {
            refusal!("a NIC could read this memory before a copy to it has landed, because {why}")
        })
    }

    fn vouch(&self, allocation: &Allocation) -> Result<(), Unwatchable> {
        if allocation.id == FOREIGN {
            return Err(Unwatchable::new("memory that HIP did not allocate has no buffer ID"));
        }
        // Up to HIP 6.3 this stays 0. There a pool's block is an ordinary allocation, which keeps
        // its pages for as long as its ID.
        let [pool] = self
            .attributes(allocation.range.start(), [MempoolHandle])
            .map_err(|_| Unwatchable::new("the HIP runtime did not describe the allocation"))?;
        if pool != 0 {
            return Err(Unwatchable::new(
                "a stream-ordered pool (hipMallocAsync) can change the pages behind an address",
            ));
        }
        if !self.hsa.report_free(allocation.range) {
            return Err(Unwatchable::new(
                "HIP reports no free of imported memory, nor before 6.2 of a mapping (hipMemMap)",
            ));
        }
        Ok(())
    }

    fn export(&self, allocation: &Allocation, range: AddrRange) -> Result<DmaBuf, Refusal> {
        // The dma-buf is the whole block around the allocation; HSA refuses bytes beyond its end.
        let len = range.end().min(allocation.range.end()).saturating_sub(range.start());
        self.hsa.dma_buf(AddrRange::saturating(range.start(), len))
    }
}
