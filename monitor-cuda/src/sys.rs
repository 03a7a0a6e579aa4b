//! The driver's functions, behind safe calls. Names and numbers are those of `cuda.h`.

#[cfg(feature = "link")]
use cuda_driver_sys as linked;
use monitor_core::{AddrRange, DmaBuf, Refusal};
use monitor_gpu::{Sonames, adopt_dma_buf, function, refusal, required};
use mrcache_process::Library;
use std::ffi::{c_int, c_uint, c_void};

// SAFETY: the vendor's library may be loaded at any time, as its own runtimes and plug-ins do.
pub(crate) const SONAMES: Sonames = unsafe { Sonames::new(&[c"libcuda.so.1"]) };

/// A `CUresult`.
pub(crate) type Code = c_int;
pub(crate) const NOT_INITIALIZED: Code = 3;
pub(crate) const DEINITIALIZED: Code = 4;
const STUB_LIBRARY: Code = 34;
pub(crate) const NO_DEVICE: Code = 100;
pub(crate) const INVALID_CONTEXT: Code = 201;
pub(crate) const NOT_SUPPORTED: Code = 801;

pub(crate) const MEMORYTYPE_HOST: u32 = 1;
const CTX_MAP_HOST: c_uint = 0x08;
const CTX_SYNC_MEMOPS: c_uint = 0x80;
const DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: c_uint = 88;
const DEVICE_ATTRIBUTE_USES_HOST_PAGE_TABLES: c_uint = 100;
const DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_uint = 124;
const HANDLE_TYPE_DMA_BUF_FD: c_uint = 1;

/// A `CUpointer_attribute`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Attribute {
    Context = 1,
    MemoryType = 2,
    SyncMemops = 6,
    BufferId = 7,
    IsManaged = 8,
    DeviceOrdinal = 9,
    RangeStart = 11,
    RangeSize = 12,
    MempoolHandle = 17,
}

/// A `CUpointer_attribute` that the header defines, and lists for neither of the two queries.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Unlisted {
    IsRdmaCapable = 15,
    MappingSize = 18,
    MappingStart = 19,
    BlockId = 20,
}

type Context = *mut c_void;
type GetHandle = unsafe extern "C" fn(*mut c_int, u64, usize, c_uint, u64) -> Code;

pub(crate) struct Cuda {
    device_count: unsafe extern "C" fn(*mut c_int) -> Code,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> Code,
    device_attribute: unsafe extern "C" fn(*mut c_int, c_uint, c_int) -> Code,
    attribute: unsafe extern "C" fn(*mut u64, Unlisted, u64) -> Code,
    attributes: unsafe extern "C" fn(c_uint, *mut u32, *mut *mut u64, u64) -> Code,
    set_attribute: unsafe extern "C" fn(*const c_uint, Attribute, u64) -> Code,
    push: unsafe extern "C" fn(Context) -> Code,
    pop: unsafe extern "C" fn(*mut Context) -> Code,
    context_flags: unsafe extern "C" fn(*mut c_uint) -> Code,
    primary_state: unsafe extern "C" fn(c_int, *mut c_uint, *mut c_int) -> Code,
    primary_retain: unsafe extern "C" fn(*mut Context, c_int) -> Code,
    primary_release: unsafe extern "C" fn(c_int) -> Code,
    address_range: Option<unsafe extern "C" fn(*mut u64, *mut usize, u64) -> Code>,
    /// From CUDA 11.0.
    retain_handle: Option<unsafe extern "C" fn(*mut u64, usize) -> Code>,
    release_handle: Option<unsafe extern "C" fn(u64) -> Code>,
    /// From CUDA 11.7.
    get_handle: Option<GetHandle>,
    /// From CUDA 12.1.
    set_context_flags: Option<unsafe extern "C" fn(c_uint) -> Code>,
}

fn check(code: Code) -> Result<(), Code> {
    if code == 0 { Ok(()) } else { Err(code) }
}

impl Cuda {
    pub(crate) fn new(library: Library) -> Result<Self, Refusal> {
        // SAFETY: each type is the one in `cuda.h`, with integers for enums.
        let cuda = unsafe {
            Self {
                device_count: function!(library, linked::cuDeviceGetCount),
                device: function!(library, linked::cuDeviceGet),
                device_attribute: function!(library, linked::cuDeviceGetAttribute),
                attribute: function!(library, linked::cuPointerGetAttribute),
                attributes: function!(library, linked::cuPointerGetAttributes),
                set_attribute: function!(library, linked::cuPointerSetAttribute),
                push: function!(library, linked::cuCtxPushCurrent_v2),
                pop: function!(library, linked::cuCtxPopCurrent_v2),
                context_flags: function!(library, linked::cuCtxGetFlags),
                primary_state: function!(library, linked::cuDevicePrimaryCtxGetState),
                primary_retain: function!(library, linked::cuDevicePrimaryCtxRetain),
                // The rest are newer than the bindings.
                primary_release: match library.optional(c"cuDevicePrimaryCtxRelease_v2") {
                    Some(function) => function,
                    None => required(library, c"cuDevicePrimaryCtxRelease")?,
                },
                address_range: library.optional(c"cuMemGetAddressRange_v2"),
                retain_handle: library.optional(c"cuMemRetainAllocationHandle"),
                release_handle: library.optional(c"cuMemRelease"),
                get_handle: library.optional(c"cuMemGetHandleForAddressRange"),
                set_context_flags: library.optional(c"cuCtxSetFlags"),
            }
        };
        if cuda.ping() == Err(STUB_LIBRARY) {
            return Err(refusal!(
                "{library} is NVIDIA's stub library, which is only for linking: \
                 put the driver's libcuda.so.1 before it in the search path"
            ));
        }
        Ok(cuda)
    }

    /// Succeeds if the driver is running. Needs no context, and initialises nothing.
    pub(crate) fn ping(&self) -> Result<(), Code> {
        // SAFETY: the driver writes one integer.
        check(unsafe { (self.device_count)(&mut 0) })
    }

    /// The attributes of `addr`: all zeroes if the driver does not know it. Needs no context.
    #[inline]
    pub(crate) fn attributes<const N: usize>(
        &self,
        addr: usize,
        which: [Attribute; N],
    ) -> Result<[u64; N], Code> {
        self.query(addr, which.map(|it| it as u32))
    }

    /// The start, the length and the two IDs of the mapping at `addr`, in one call. The driver may
    /// refuse that.
    #[inline]
    pub(crate) fn mapping_attributes(&self, addr: usize) -> Result<[u64; 4], Code> {
        let (start, len) = (Unlisted::MappingStart as u32, Unlisted::MappingSize as u32);
        self.query(addr, [start, len, Attribute::BufferId as u32, Unlisted::BlockId as u32])
    }

    /// One attribute of a known address. The driver may refuse that too.
    #[inline]
    pub(crate) fn unlisted(&self, addr: usize, which: Unlisted) -> Result<u64, Code> {
        let mut value = 0;
        // SAFETY: none of these attributes is wider than the value.
        check(unsafe { (self.attribute)(&mut value, which, addr as u64) }).map(|()| value)
    }

    /// The allocation or the mapping that contains `addr`.
    pub(crate) fn address_range(&self, addr: usize) -> Result<AddrRange, Code> {
        let (address_range, mut start, mut len) = (self.address_range.ok_or(NOT_SUPPORTED)?, 0, 0);
        let [device] = self.attributes(addr, [Attribute::DeviceOrdinal])?;
        // SAFETY: the driver writes two words.
        let ask = || check(unsafe { address_range(&mut start, &mut len, addr as u64) });
        self.in_context(addr, device as u32, ask)?;
        Ok(AddrRange::saturating(start as usize, len))
    }

    #[inline]
    fn query<const N: usize>(&self, addr: usize, mut which: [u32; N]) -> Result<[u64; N], Code> {
        // A narrower value lands in the low bytes: CUDA runs only on little-endian machines.
        let mut values = [0u64; N];
        let mut slots = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: both arrays have `N` items, and none of these attributes is wider than its slot.
        check(unsafe {
            (self.attributes)(N as c_uint, which.as_mut_ptr(), slots.as_mut_ptr(), addr as u64)
        })?;
        Ok(values)
    }

    /// Makes synchronous copies to the allocation finish before they return, as a NIC needs.
    pub(crate) fn sync_memops(&self, addr: usize) -> Result<(), Code> {
        // SAFETY: the driver reads one integer.
        check(unsafe { (self.set_attribute)(&1, Attribute::SyncMemops, addr as u64) })
    }

    /// As [`Self::sync_memops`], for every copy that is made in the thread's context.
    pub(crate) fn sync_context(&self) -> Result<(), Code> {
        let (set_flags, mut flags) = (self.set_context_flags.ok_or(NOT_SUPPORTED)?, 0);
        // SAFETY: the driver writes one integer.
        check(unsafe { (self.context_flags)(&mut flags) })?;
        // Setting flags takes the context's lock for writing, so it is done only once.
        if flags & CTX_SYNC_MEMOPS != 0 {
            return Ok(());
        }
        // The call overwrites the program's own flags, so those are set again. `CU_CTX_MAP_HOST`
        // is always on, and is not among those that can be set.
        // SAFETY: no preconditions.
        check(unsafe { set_flags(flags & !CTX_MAP_HOST | CTX_SYNC_MEMOPS) })
    }

    /// Whether `addr` was mapped with `cuMemMap`.
    pub(crate) fn is_mapping(&self, addr: usize) -> bool {
        let (Some(retain), Some(release)) = (self.retain_handle, self.release_handle) else {
            return false;
        };
        let mut handle = 0;
        // SAFETY: the driver writes one handle, which we give back.
        unsafe { check(retain(&mut handle, addr)).map(|()| release(handle)).is_ok() }
    }

    /// Whether `addr` is from a stream-ordered pool. Drivers older than 11.3 cannot say.
    pub(crate) fn is_pooled(&self, addr: usize) -> bool {
        self.attributes(addr, [Attribute::MempoolHandle]).is_ok_and(|[pool]| pool != 0)
    }

    /// A flag of a device. It is off if the driver is too old to know it.
    fn device_has(&self, ordinal: c_int, attribute: c_uint) -> bool {
        let (mut device, mut value) = (0, 0);
        // SAFETY: each call writes one integer, or none if it fails.
        unsafe {
            (self.device)(&mut device, ordinal);
            (self.device_attribute)(&mut value, attribute, device);
        }
        value != 0
    }

    /// Whether the driver and the device can export a dma-buf.
    pub(crate) fn has_dma_buf(&self, ordinal: u32) -> bool {
        self.device_has(ordinal as c_int, DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
    }

    /// Whether some device reaches any host memory, and not through the host's own page tables.
    pub(crate) fn uses_hmm(&self) -> bool {
        let mut count = 0;
        // SAFETY: the driver writes one integer.
        unsafe { (self.device_count)(&mut count) };
        (0..count).any(|ordinal| {
            self.device_has(ordinal, DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)
                && !self.device_has(ordinal, DEVICE_ATTRIBUTE_USES_HOST_PAGE_TABLES)
        })
    }

    /// Exports whole pages. Needs a context.
    pub(crate) fn dma_buf(
        &self,
        pages: AddrRange,
        offset: u64,
    ) -> Result<Result<DmaBuf, Refusal>, Code> {
        let get_handle = self.get_handle.ok_or(NOT_SUPPORTED)?;
        let mut fd = -1;
        // SAFETY: for this type the driver writes one descriptor, which is then ours.
        unsafe {
            check(get_handle(
                &mut fd,
                pages.start() as u64,
                pages.len(),
                HANDLE_TYPE_DMA_BUF_FD,
                0,
            ))?;
            Ok(adopt_dma_buf(fd, offset))
        }
    }

    /// Runs `call` in the context that owns `addr`, whatever the thread's own is. Memory that has
    /// no context borrows its device's primary one, if the program has created that.
    pub(crate) fn in_context<T>(
        &self,
        addr: usize,
        ordinal: u32,
        call: impl FnOnce() -> Result<T, Code>,
    ) -> Result<T, Code> {
        let [owner] = self.attributes(addr, [Attribute::Context])?;
        if owner != 0 {
            return self.pushed(owner as Context, call);
        }
        let (mut device, mut active, mut primary) = (0, 0, std::ptr::null_mut());
        // SAFETY: each call writes the values that it is given; the retain is released.
        unsafe {
            check((self.device)(&mut device, ordinal as c_int))?;
            check((self.primary_state)(device, &mut 0, &mut active))?;
            if active == 0 {
                // Retaining would create it. The thread may have a context of its own.
                return call();
            }
            check((self.primary_retain)(&mut primary, device))?;
            let result = self.pushed(primary, call);
            (self.primary_release)(device);
            result
        }
    }

    fn pushed<T>(
        &self,
        context: Context,
        call: impl FnOnce() -> Result<T, Code>,
    ) -> Result<T, Code> {
        // SAFETY: the driver has just named this context, and the pop undoes the push.
        unsafe {
            check((self.push)(context))?;
            let result = call();
            (self.pop)(&mut std::ptr::null_mut());
            result
        }
    }
}
