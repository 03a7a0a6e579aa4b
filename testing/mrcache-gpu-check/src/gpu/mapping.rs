//! Reserving addresses, and mapping memory there.

use super::Gpu;
use crate::vendor::Vendor;
use anyhow::Result;

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const ON_HOST_NODE: u32 = 3;
const READ_WRITE: u32 = 3;
const DEVICE_MAPS_FOR_RDMA: u32 = 110;
const NONE: usize = 0;

/// The physical memory to create.
#[derive(Clone, Copy, PartialEq)]
pub enum Backing {
    /// On the first device, and fit for RDMA if the device allows. PyTorch and NCCL ask for this.
    Rdma,
    /// On the first device.
    Plain,
    /// On the host's first NUMA node.
    Host,
}

impl Gpu {
    /// Whether the driver tells one mapping from the next, which HIP does from 6.2 on.
    pub fn numbers_mappings(&self) -> Result<bool> {
        Ok(self.vendor == Vendor::Cuda || self.version()? >= 60_200_000)
    }

    pub fn reserve(&self, len: usize) -> Result<usize> {
        let mut addr = 0usize;
        call!(
            self,
            "cuMemAddressReserve" | "hipMemAddressReserve",
            &raw mut addr,
            len,
            NONE,
            NONE,
            NONE
        )?;
        Ok(addr)
    }

    /// Creates physical memory, and returns its handle.
    pub fn create(&self, len: usize, backing: Backing) -> Result<usize> {
        let is_for_rdma = backing == Backing::Rdma
            && self.vendor == Vendor::Cuda
            && self.device_has(DEVICE_MAPS_FOR_RDMA)?;
        let place = if backing == Backing::Host { ON_HOST_NODE } else { ON_DEVICE };
        // An allocation's properties, in the layout of early HIP 5 or in everyone else's.
        #[repr(align(8))]
        struct Properties(#[expect(dead_code, reason = "the driver reads it")] [u32; 8]);
        let properties = Properties(match (self.vendor, self.version()?) {
            (Vendor::Hip, ..50_300_000) => [0, place, 0, 0, PINNED, 0, 0, 0],
            _ => [PINNED, 0, place, 0, 0, 0, u32::from(is_for_rdma) << 8, 0],
        });
        let mut handle = 0usize;
        call!(
            self,
            "cuMemCreate" | "hipMemCreate",
            &raw mut handle,
            len,
            &raw const properties,
            NONE
        )?;
        Ok(handle)
    }

    pub fn release(&self, handle: usize) -> Result<()> {
        call!(self, "cuMemRelease" | "hipMemRelease", handle)
    }

    /// The handle that CUDA gives for the mapping at `addr`. It is released again.
    pub fn handle_at(&self, addr: usize) -> Result<usize> {
        let mut handle = 0usize;
        call!(self, "cuMemRetainAllocationHandle" | "", &raw mut handle, addr)?;
        self.release(handle).map(|()| handle)
    }

    pub fn map_handle(&self, addr: usize, len: usize, handle: usize) -> Result<()> {
        let access = [ON_DEVICE, 0, READ_WRITE];
        call!(self, "cuMemMap" | "hipMemMap", addr, len, NONE, handle, NONE)?;
        call!(self, "cuMemSetAccess" | "hipMemSetAccess", addr, len, access.as_ptr(), 1usize)
    }

    /// Backs part of a reservation with new memory, which goes when it is unmapped.
    pub fn map_new(&self, addr: usize, len: usize, backing: Backing) -> Result<()> {
        let handle = self.create(len, backing)?;
        self.map_handle(addr, len, handle)?;
        self.release(handle)
    }

    pub fn map(&self, addr: usize, len: usize) -> Result<()> {
        self.map_new(addr, len, Backing::Rdma)
    }

    /// A new reservation that is filled with `count` mappings of `len` bytes.
    pub fn map_many(&self, count: usize, len: usize) -> Result<usize> {
        let addr = self.reserve(count * len)?;
        (0..count).try_for_each(|n| self.map(addr + n * len, len)).map(|()| addr)
    }

    pub fn unmap(&self, addr: usize, len: usize) -> Result<()> {
        call!(self, "cuMemUnmap" | "hipMemUnmap", addr, len)
    }

    /// Puts new memory in the place of a mapping.
    pub fn remap(&self, addr: usize, len: usize) -> Result<()> {
        self.unmap(addr, len)?;
        self.map(addr, len)
    }
}
