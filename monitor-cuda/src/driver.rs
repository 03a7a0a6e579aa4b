//! What CUDA's answers mean to a cache.

use crate::sys::{self, Attribute::*, Cuda};
use monitor_core::{AddrRange, Allocation, DmaBuf, MemoryKind, Refusal, Unwatchable};
use monitor_gpu::{Driver, Library, State, refusal};
use std::ffi::CStr;

// SAFETY: the vendor's library may be loaded at any time, as its own runtimes and plug-ins do.
unsafe impl Driver for Cuda {
    const NAME: &'static str = "cuda";
    const KIND: MemoryKind = MemoryKind::Cuda;
    const FILE_PREFIX: &'static str = "libcuda.so";
    const SONAMES: &'static [&'static CStr] = &[c"libcuda.so.1"];
    // A discrete GPU, WSL, and Tegra old and new.
    const DEVICE_FILES: &'static [&'static str] =
        &["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvhost-gpu", "/dev/nvgpu"];

    fn bind(library: &Library) -> Result<Self, Refusal> {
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
        Ok(Some(Allocation::new(kind, u32::try_from(device as i32).unwrap_or(0), range, id)))
    }

    #[inline]
    fn buffer_id(&self, addr: usize) -> Option<u64> {
        let [id] = self.attributes(addr, [BufferId]).ok()?;
        (id != 0).then_some(id)
    }

    fn prepare(&self, allocation: &Allocation) -> Result<(), Unwatchable> {
        let addr = allocation.range.start();
        let synced = self.in_context(addr, allocation.device, || self.sync_memops(addr));
        let [context] = self
            .attributes(addr, [Context])
            .map_err(|_| Unwatchable::new("the CUDA driver did not describe the allocation"))?;
        // Drivers older than 11.3 do not know this attribute.
        if self.attributes(addr, [MempoolHandle]).is_ok_and(|[pool]| pool != 0) {
            return Err(Unwatchable::new(
                "a stream-ordered pool (cudaMallocAsync) can change the pages behind an address",
            ));
        }
        // The range of a mapping is its reservation, which need not be mapped at its start.
        if context == 0 || self.is_mapping(addr) {
            return Err(Unwatchable::new(
                "a virtual-memory mapping (cuMemMap) can change the pages behind an address",
            ));
        }
        synced.map_err(|_| Unwatchable::new("the CUDA driver refused to set SYNC_MEMOPS"))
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
