//! HIP's functions, behind safe calls. Names and numbers are those of `hip_runtime_api.h`.
//!
//! Every one of them initialises HIP, so they are for a running runtime only. They are chosen to
//! succeed on any address: a failure would turn up in the program's `hipGetLastError`.

use crate::hsa::Hsa;
#[cfg(feature = "link")]
use hip_sys::hiprt as linked;
use monitor_core::{AddrRange, Refusal};
use monitor_gpu::{Sonames, function, refusal};
use mrcache_process::Library;
use std::ffi::{c_int, c_uint};

// SAFETY: the vendor's library may be loaded at any time, as its own runtimes and plug-ins do.
pub(crate) const SONAMES: Sonames =
    unsafe { Sonames::new(&[c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so.5"]) };

/// A `hipError_t`.
type Code = c_int;

/// A `hipPointer_attribute`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Attribute {
    /// HIP 5 reads through a pointer that it does not know: ask for the ID first.
    MemoryType = 2,
    SyncMemops = 6,
    BufferId = 7,
    IsManaged = 8,
    DeviceOrdinal = 9,
    RangeStart = 11,
    MempoolHandle = 17,
}

pub(crate) struct Hip {
    pub(crate) hsa: Hsa,
    version: unsafe extern "C" fn(*mut c_int) -> Code,
    attributes: unsafe extern "C" fn(c_uint, *mut Attribute, *mut *mut u64, usize) -> Code,
    address_range: unsafe extern "C" fn(*mut usize, *mut usize, usize) -> Code,
    /// HIP 5.2 lacks it.
    set_attribute: Option<unsafe extern "C" fn(*const c_uint, Attribute, usize) -> Code>,
}

#[inline]
fn check(function: &str, code: Code) -> Result<(), Refusal> {
    match code {
        0 => Ok(()),
        _ => Err(refusal!("{function} failed with error {code}")),
    }
}

impl Hip {
    pub(crate) fn new(library: Library) -> Result<Self, Refusal> {
        // SAFETY: each type is the one in the header, with integers for enums and plain addresses.
        unsafe {
            Ok(Self {
                hsa: Hsa::under(library)?,
                version: function!(library, linked::hipRuntimeGetVersion),
                attributes: function!(library, linked::hipDrvPointerGetAttributes),
                address_range: function!(library, linked::hipMemGetAddressRange),
                set_attribute: library.optional(c"hipPointerSetAttribute"),
            })
        }
    }

    /// The major and the minor version.
    pub(crate) fn version(&self) -> Result<(c_int, c_int), Refusal> {
        let mut version = 0;
        // SAFETY: the runtime writes one integer.
        check("hipRuntimeGetVersion", unsafe { (self.version)(&mut version) })?;
        Ok((version / 10_000_000, version / 100_000 % 100))
    }

    /// The number of `hipMemoryTypeHost`, which HIP 6 changed.
    pub(crate) fn host_memory_type(&self) -> Result<u64, Refusal> {
        Ok((self.version()? >= (6, 0)).into())
    }

    /// Asks that synchronous copies of a known allocation finish before they return.
    pub(crate) fn sync_memops(&self, addr: usize) -> Result<(), Refusal> {
        // SAFETY: the runtime reads one integer.
        let set = self.set_attribute.map(|set| unsafe { set(&1, Attribute::SyncMemops, addr) });
        check("setting SYNC_MEMOPS", set.unwrap_or(0))
    }

    /// The attributes of `addr`, which is not null. One that the runtime lacks stays 0.
    #[inline]
    pub(crate) fn attributes<const N: usize>(
        &self,
        addr: usize,
        mut which: [Attribute; N],
    ) -> Result<[u64; N], Refusal> {
        // Widths differ between versions; on a little-endian machine all fit a zeroed slot.
        let mut values = [0u64; N];
        let mut slots = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: both arrays have `N` items, and no attribute is wider than its slot.
        let code =
            unsafe { (self.attributes)(N as c_uint, which.as_mut_ptr(), slots.as_mut_ptr(), addr) };
        check("hipDrvPointerGetAttributes", code).map(|()| values)
    }

    /// The start and length of a known allocation. The range-size attribute is cut at 4 GiB.
    pub(crate) fn extent(&self, addr: usize) -> Result<AddrRange, Refusal> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: the runtime writes two words.
        check("hipMemGetAddressRange", unsafe {
            (self.address_range)(&mut start, &mut len, addr)
        })?;
        Ok(AddrRange::saturating(start, len))
    }
}
