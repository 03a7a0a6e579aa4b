//! What CUDA's answers mean to a cache.

use crate::mapping;
use crate::sys::{self, Attribute::*, Cuda, Unlisted};
use monitor_core::{AddrRange, Allocation, DmaBuf, MemoryKind, Refusal, Unwatchable};
use monitor_gpu::{Driver, Sonames, State, refusal};
use mrcache_process::{Library, note_hmm};

impl Driver for Cuda {
    const NAME: &'static str = "cuda";
    const KIND: MemoryKind = MemoryKind::Cuda;
    const FILE_PREFIX: &'static str = "libcuda.so";
    const SONAMES: Sonames = sys::SONAMES;
    // A discrete GPU, WSL, and Tegra old and new.
    const DEVICE_FILES: &'static [&'static str] =
        &["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvhost-gpu", "/dev/nvgpu"];

    fn bind(library: Library) -> Result<Self, Refusal> {
        Self::new(library)
    }

    fn state(&self) -> State {
        match self.ping() {
            Ok(()) => State::Running,
            Err(sys::NOT_INITIALIZED) => State::Idle,
            Err(sys::DEINITIALIZED) => State::ShutDown,
            Err(sys::NO_DEVICE) => State::NoDevice,
            Err(code) => State::Failed(code),
        }
    }

    fn on_running(&self) {
        note_hmm(self.uses_hmm());
    }

    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
        if addr == 0 {
            return Ok(None);
        }
        let which = [MemoryType, IsManaged, DeviceOrdinal, BufferId, RangeStart, RangeSize];
        let [memory_type, managed, device, id, start, len] =
            self.attributes(addr, which).map_err(|code| {
                refusal!("cuPointerGetAttributes({addr:#x}) failed with error {code}")
            })?;
        let kind = match memory_type as u32 {
            0 => return Ok(None),
            _ if managed != 0 => MemoryKind::Managed,
            sys::MEMORYTYPE_HOST => MemoryKind::PinnedHost,
            _ => MemoryKind::Cuda,
        };
        let range = AddrRange::saturating(start as usize, len as usize);
        if !range.contains(AddrRange::saturating(addr, 1)) {
            // Registered host memory can have another address on the device, which is the one given.
            return match kind {
                MemoryKind::PinnedHost => Ok(None),
                _ => Err(refusal!("the CUDA driver places {addr:#x} in {range}")),
            };
        }
        let device = u32::try_from(device as i32).unwrap_or(0);
        let mut allocation = Allocation::new(kind, device, range, id);
        // For a mapping, the range above is that of its whole reservation.
        if kind == MemoryKind::Cuda
            && self.is_mapping(addr)
            && !self.is_pooled(addr)
            && let Some((range, id)) = self.mapping(addr)
        {
            (allocation.range, allocation.id, allocation.is_mapped) = (range, id, true);
        }
        Ok(Some(allocation))
    }

    #[inline]
    fn buffer_id(&self, addr: usize) -> Option<u64> {
        mapping::buffer_id(self, addr)
    }

    #[inline]
    fn mapping(&self, addr: usize) -> Option<(AddrRange, u64)> {
        mapping::describe(self, addr)
    }

    fn reservation(&self, addr: usize) -> AddrRange {
        mapping::reservation(self, addr).unwrap_or_default()
    }

    fn order_copies(&self, allocation: &Allocation) -> Result<(), Refusal> {
        let (addr, device) = (allocation.range.start(), allocation.device);
        if !allocation.is_mapped {
            if self.attributes(addr, [SyncMemops]).is_ok_and(|[is_set]| is_set != 0) {
                return Ok(());
            }
            match self.in_context(addr, device, || self.sync_memops(addr)) {
                Err(sys::NOT_SUPPORTED) => {}
                set => return set.map_err(|code| unordered("SYNC_MEMOPS", code)),
            }
        }
        // Such memory has no flag of its own, and no context either. Its copies are made in the
        // device's primary context, or in one that the program has made current.
        let in_primary = self.in_context(addr, device, || self.sync_context());
        let in_both = in_primary.and_then(|()| match self.sync_context() {
            Err(sys::INVALID_CONTEXT) => Ok(()),
            in_current => in_current,
        });
        in_both.map_err(|code| unordered("CU_CTX_SYNC_MEMOPS", code))
    }

    fn vouch(&self, allocation: &Allocation) -> Result<(), Unwatchable> {
        let addr = allocation.range.start();
        let [context] = self
            .attributes(addr, [Context])
            .map_err(|_| Unwatchable::new("the CUDA driver did not describe the allocation"))?;
        if self.is_pooled(addr) {
            // The header promises a new ID for each allocation, from whichever function. That is of
            // no use if what the driver has described is the pool.
            return match self.address_range(addr) {
                Ok(range) if range == allocation.range => Ok(()),
                _ => Err(Unwatchable::new(
                    "the CUDA driver does not tell this allocation from the rest of its pool",
                )),
            };
        }
        if context == 0 || self.is_mapping(addr) {
            return Err(Unwatchable::new(
                "the CUDA driver names neither a context nor a mapping that holds the pages",
            ));
        }
        Ok(())
    }

    fn obstacle(&self, addr: usize) -> Option<&'static str> {
        let [pool] = self.attributes(addr, [MempoolHandle]).ok()?;
        // A driver that will not say is given the benefit of the doubt.
        match (self.unlisted(addr, Unlisted::IsRdmaCapable).unwrap_or(1), pool) {
            (0, 0) if self.is_mapping(addr) => Some(
                "the mapped memory was not created for RDMA; pass gpuDirectRDMACapable to cuMemCreate",
            ),
            (0, 0) => Some("the CUDA driver says that GPUDirect RDMA cannot use this memory"),
            (_, 0) => None,
            _ => Some(
                "a NIC reaches a stream-ordered pool (cudaMallocAsync) only through a dma-buf; \
                 allocate with cudaMalloc or cuMemCreate",
            ),
        }
    }

    fn export(&self, allocation: &Allocation, range: AddrRange) -> Result<DmaBuf, Refusal> {
        if !self.has_dma_buf(allocation.device) {
            return Err(Refusal::new(
                "the CUDA driver cannot export a dma-buf: that needs CUDA 11.7, \
                 the open kernel modules and a GPU with GPUDirect RDMA",
            ));
        }
        let pages = range.to_pages();
        let offset = (range.start() - pages.start()) as u64;
        let exported =
            self.in_context(range.start(), allocation.device, || self.dma_buf(pages, offset));
        exported.map_err(|code| {
            refusal!("cuMemGetHandleForAddressRange({pages}) failed with error {code}")
        })?
    }
}

fn unordered(flag: &str, code: sys::Code) -> Refusal {
    let advice = match code {
        sys::NOT_SUPPORTED => "; that needs the driver of CUDA 12.1 or later",
        sys::INVALID_CONTEXT => "; acquire on a thread whose CUDA context is current",
        _ => "",
    };
    refusal!(
        "a NIC could read this memory before a copy to it has landed, because setting {flag} \
         failed with error {code}{advice}"
    )
}
