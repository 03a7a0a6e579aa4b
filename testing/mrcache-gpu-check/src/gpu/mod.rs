//! The program's side of a driver: the calls with which any program allocates and frees.
//!
//! CUDA and HIP mostly differ only in their names, so a call gives both.

#[macro_use]
mod call;
mod mapping;
mod work;

pub use call::code_of;
pub use mapping::Backing;

use crate::vendor::Vendor;
use anyhow::{Context, Result, ensure};
use mrcache_process::Library;
use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

/// An initialised driver.
pub struct Gpu {
    pub vendor: Vendor,
    library: Library,
}

const NO_FLAGS: u32 = 0;
const DEFAULT_STREAM: usize = 0;

impl Gpu {
    /// Initialises the driver, and uses its first device on this thread.
    pub fn open(vendor: Vendor) -> Result<Self> {
        let gpu = Self { vendor, library: vendor.load().context("no library")? };
        call!(gpu, "cuInit" | "hipInit", NO_FLAGS)?;
        ensure!(gpu.devices()? > 0, "no device");
        gpu.use_device(0)?;
        Ok(gpu)
    }

    pub fn library(&self) -> Library {
        self.library
    }

    pub fn devices(&self) -> Result<c_int> {
        let mut count: c_int = 0;
        call!(self, "cuDeviceGetCount" | "hipGetDeviceCount", &raw mut count).map(|()| count)
    }

    /// Makes a device this thread's current one.
    pub fn use_device(&self, ordinal: c_int) -> Result<()> {
        if self.vendor == Vendor::Hip {
            return call!(self, "" | "hipSetDevice", ordinal);
        }
        let mut context = 0usize;
        call!(self, "cuDevicePrimaryCtxRetain" | "", &raw mut context, self.cuda_device(ordinal)?)?;
        call!(self, "cuCtxSetCurrent" | "", context)
    }

    /// The version of CUDA's driver or of HIP's runtime, as the vendor numbers it.
    pub fn version(&self) -> Result<c_int> {
        let mut version: c_int = 0;
        call!(self, "cuDriverGetVersion" | "hipRuntimeGetVersion", &raw mut version)
            .map(|()| version)
    }

    /// A `CUdevice_attribute` of the first device.
    pub fn device_has(&self, which: u32) -> Result<bool> {
        let mut value: c_int = 0;
        call!(self, "cuDeviceGetAttribute" | "", &raw mut value, which, self.cuda_device(0)?)?;
        Ok(value != 0)
    }

    /// The bytes of the device's memory that are free.
    pub fn room(&self) -> Result<usize> {
        let (mut room, mut total) = (0usize, 0usize);
        call!(self, "cuMemGetInfo_v2" | "hipMemGetInfo", &raw mut room, &raw mut total)
            .map(|()| room)
    }

    fn cuda_device(&self, ordinal: c_int) -> Result<c_int> {
        let mut device: c_int = 0;
        call!(self, "cuDeviceGet" | "", &raw mut device, ordinal).map(|()| device)
    }

    /// Destroys the first device's context with all its memory, and makes another.
    pub fn reset(&self) -> Result<()> {
        match self.vendor {
            Vendor::Cuda => call!(self, "cuDevicePrimaryCtxReset_v2" | "", self.cuda_device(0)?)?,
            Vendor::Hip => call!(self, "" | "hipDeviceReset",)?,
        }
        self.use_device(0)
    }

    /// What a monitor must leave as it found it: the thread's context, or its last error.
    pub fn thread_state(&self) -> Result<usize> {
        let mut context = 0usize;
        match self.vendor {
            Vendor::Cuda => call!(self, "cuCtxGetCurrent" | "", &raw mut context)?,
            Vendor::Hip => call!(self, "" | "hipGetLastError",)?,
        }
        Ok(context)
    }

    pub fn alloc(&self, len: usize) -> Result<usize> {
        let mut addr = 0usize;
        call!(self, "cuMemAlloc_v2" | "hipMalloc", &raw mut addr, len).map(|()| addr)
    }

    pub fn free(&self, addr: usize) -> Result<()> {
        call!(self, "cuMemFree_v2" | "hipFree", addr)
    }

    pub fn alloc_managed(&self, len: usize) -> Result<usize> {
        let (mut addr, attach_global) = (0usize, 1u32);
        call!(self, "cuMemAllocManaged" | "hipMallocManaged", &raw mut addr, len, attach_global)?;
        Ok(addr)
    }

    pub fn alloc_pinned(&self, len: usize) -> Result<usize> {
        let mut addr = 0usize;
        call!(self, "cuMemHostAlloc" | "hipHostMalloc", &raw mut addr, len, NO_FLAGS).map(|()| addr)
    }

    pub fn free_pinned(&self, addr: usize) -> Result<()> {
        call!(self, "cuMemFreeHost" | "hipHostFree", addr)
    }

    /// Pins memory that stays mapped until the process ends.
    pub fn pin(&self, addr: usize, len: usize) -> Result<()> {
        call!(self, "cuMemHostRegister_v2" | "hipHostRegister", addr, len, NO_FLAGS)
    }

    pub fn alloc_pooled(&self, len: usize) -> Result<usize> {
        let mut addr = 0usize;
        call!(self, "cuMemAllocAsync" | "hipMallocAsync", &raw mut addr, len, DEFAULT_STREAM)?;
        self.synchronize().map(|()| addr)
    }

    /// The default pool gives its idle memory back to the driver when a stream is synchronised.
    pub fn free_pooled(&self, addr: usize) -> Result<()> {
        call!(self, "cuMemFreeAsync" | "hipFreeAsync", addr, DEFAULT_STREAM)?;
        self.synchronize()
    }

    pub fn attribute(&self, addr: usize, which: u32) -> Result<u64> {
        let mut value = 0u64;
        call!(
            self,
            "cuPointerGetAttribute" | "hipPointerGetAttribute",
            &raw mut value,
            which,
            addr
        )?;
        Ok(value)
    }

    /// As [`Self::attribute`], through the function that the monitors use. It gives 0 for an
    /// address that the driver does not know.
    pub fn attribute_or_zero(&self, addr: usize, mut which: u32) -> Result<u64> {
        let mut value = 0u64;
        let mut slot = &raw mut value;
        call!(
            self,
            "cuPointerGetAttributes" | "hipDrvPointerGetAttributes",
            1u32,
            &raw mut which,
            &raw mut slot,
            addr
        )?;
        Ok(value)
    }

    /// Exports whole pages of CUDA memory.
    pub fn export(&self, addr: usize, len: usize) -> Result<OwnedFd> {
        let (mut fd, dma_buf): (c_int, u32) = (-1, 1);
        call!(self, "cuMemGetHandleForAddressRange" | "", &raw mut fd, addr, len, dma_buf, 0u64)?;
        // SAFETY: the driver has opened the descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// The ground truth, asked through another function than the monitors use.
    pub fn buffer_id(&self, addr: usize) -> Result<u64> {
        self.attribute(addr, 7)
    }

    pub fn has_sync_memops(&self, addr: usize) -> Result<bool> {
        self.attribute(addr, 6).map(|value| value != 0)
    }

    /// Whether the driver admits that the memory belongs to a pool.
    pub fn names_pool(&self, addr: usize) -> bool {
        self.attribute(addr, 17).is_ok_and(|pool| pool != 0)
    }
}
