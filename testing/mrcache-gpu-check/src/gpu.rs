//! The program's side of a driver: the calls with which any program allocates and frees.
//!
//! CUDA and HIP mostly differ only in their names, so a call gives both.

use crate::vendor::Vendor;
use anyhow::{Context, Result, ensure};
use monitor_gpu::Library;
use std::ffi::c_int;

/// An initialised driver.
pub struct Gpu {
    pub vendor: Vendor,
    library: Library,
}

/// Calls a driver's function, and fails unless it returns 0. Each argument has the width that the
/// header gives it; an address, a handle or a stream is a `usize`.
macro_rules! call {
    (@any $argument:expr) => { _ };
    ($gpu:expr, $cuda:literal | $hip:literal, $($argument:expr),*) => {{
        let name = $gpu.vendor.pick($cuda, $hip);
        // SAFETY: the stand-ins, compiled against the headers, check these very calls.
        let code = unsafe {
            type_of!($gpu.library.function(name)?, $($argument),*)($($argument),*)
        };
        if code == 0 { Ok(()) } else { Err(anyhow::anyhow!("{name} failed with error {code}")) }
    }};
}

macro_rules! type_of {
    ($function:expr, $($argument:expr),*) => {{
        let function: unsafe extern "C" fn($(call!(@any $argument)),*) -> c_int = $function;
        function
    }};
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

    pub fn library(&self) -> &Library {
        &self.library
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

    fn synchronize(&self) -> Result<()> {
        call!(self, "cuStreamSynchronize" | "hipStreamSynchronize", DEFAULT_STREAM)
    }

    pub fn reserve(&self, len: usize) -> Result<usize> {
        let mut addr = 0usize;
        let none = 0usize;
        call!(
            self,
            "cuMemAddressReserve" | "hipMemAddressReserve",
            &raw mut addr,
            len,
            none,
            none,
            none
        )?;
        Ok(addr)
    }

    /// Backs a reservation with new memory of the first device.
    pub fn map(&self, addr: usize, len: usize) -> Result<()> {
        const PINNED: u32 = 1;
        const ON_DEVICE: u32 = 1;
        const READ_WRITE: u32 = 3;
        let mut version: c_int = c_int::MAX;
        if self.vendor == Vendor::Hip {
            call!(self, "" | "hipRuntimeGetVersion", &raw mut version)?;
        }
        // An allocation's properties, in the layout of early HIP 5 or in everyone else's.
        #[repr(align(8))]
        struct Properties(#[expect(dead_code, reason = "the driver reads it")] [u32; 8]);
        let properties = Properties(match version {
            ..50_300_000 => [0, ON_DEVICE, 0, 0, PINNED, 0, 0, 0],
            _ => [PINNED, 0, ON_DEVICE, 0, 0, 0, 0, 0],
        });
        let (mut handle, none, access) = (0usize, 0usize, [ON_DEVICE, 0, READ_WRITE]);
        call!(
            self,
            "cuMemCreate" | "hipMemCreate",
            &raw mut handle,
            len,
            &raw const properties,
            none
        )?;
        call!(self, "cuMemMap" | "hipMemMap", addr, len, none, handle, none)?;
        call!(self, "cuMemSetAccess" | "hipMemSetAccess", addr, len, access.as_ptr(), 1usize)?;
        call!(self, "cuMemRelease" | "hipMemRelease", handle)
    }

    pub fn unmap(&self, addr: usize, len: usize) -> Result<()> {
        call!(self, "cuMemUnmap" | "hipMemUnmap", addr, len)
    }

    fn attribute(&self, addr: usize, which: u32) -> Result<u64> {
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
