//! The HSA runtime under HIP, behind safe calls. Names and numbers are those of `hsa.h` and
//! `hsa_ext_amd.h`. Unlike HIP's, none of these functions starts anything.

use monitor_core::{AddrRange, Cause, DmaBuf, Event, Refusal, notify};
use monitor_gpu::{adopt_dma_buf, loaded, refusal, required};
use mrcache_process::Library;
use std::ffi::{c_int, c_uint};

/// An `hsa_status_t`.
pub(crate) type Status = c_int;
pub(crate) const NOT_INITIALIZED: Status = 0x100B;

const SYSTEM_INFO_VERSION_MAJOR: c_uint = 0;
const POINTER_TYPE_UNKNOWN: c_uint = 0;
const POINTER_TYPE_HSA: c_uint = 1;
const POINTER_TYPE_LOCKED: c_uint = 2;
const POINTER_TYPE_IPC: c_uint = 4;

/// The start of an `hsa_amd_pointer_info_t`. The runtime fills no more than `size` says.
#[derive(Default)]
#[repr(C)]
struct PointerInfo {
    size: u32,
    pointer_type: c_uint,
    agent_base: usize,
    host_base: usize,
    len: usize,
    user_data: usize,
    owner: u64,
}

type OnFree = extern "C" fn(usize, usize);
type Export = unsafe extern "C" fn(usize, usize, *mut c_int, *mut u64) -> Status;

pub(crate) struct Hsa {
    system_info: unsafe extern "C" fn(c_uint, *mut u16) -> Status,
    pointer_info: unsafe extern "C" fn(usize, *mut PointerInfo, usize, usize, usize) -> Status,
    on_free: unsafe extern "C" fn(usize, OnFree, usize) -> Status,
    /// From ROCm 5.6.
    export: Option<Export>,
}

impl Hsa {
    /// The runtime that `hip` depends on, or else one that it has loaded.
    pub(crate) fn under(hip: Library) -> Result<Self, Refusal> {
        Self::new(hip).or_else(|refusal| {
            loaded("libhsa-runtime64").next().map_or(Err(refusal), |hsa| Self::new(hsa?))
        })
    }

    fn new(library: Library) -> Result<Self, Refusal> {
        // SAFETY: each type is the one in the headers, with integers for enums and plain addresses.
        unsafe {
            Ok(Self {
                system_info: required(library, c"hsa_system_get_info")?,
                pointer_info: required(library, c"hsa_amd_pointer_info")?,
                on_free: required(library, c"hsa_amd_register_deallocation_callback")?,
                export: library.optional(c"hsa_amd_portable_export_dmabuf"),
            })
        }
    }

    /// 0 if the runtime is open.
    #[inline]
    pub(crate) fn status(&self) -> Status {
        // SAFETY: this attribute has 16 bits.
        unsafe { (self.system_info)(SYSTEM_INFO_VERSION_MAJOR, &mut 0) }
    }

    fn describe(&self, addr: usize) -> Result<PointerInfo, Refusal> {
        let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() };
        // SAFETY: `info` says how large it is, and the null pointers ask for no list of agents.
        match unsafe { (self.pointer_info)(addr, &mut info, 0, 0, 0) } {
            0 => Ok(info),
            status => Err(failed("hsa_amd_pointer_info", status)),
        }
    }

    /// The runtime's own allocation around `addr`; `None` for the program's host memory.
    pub(crate) fn allocation(&self, addr: usize) -> Result<Option<AddrRange>, Refusal> {
        let info = self.describe(addr)?;
        let is_own = !matches!(info.pointer_type, POINTER_TYPE_UNKNOWN | POINTER_TYPE_LOCKED);
        Ok(is_own.then(|| AddrRange::saturating(info.agent_base, info.len)))
    }

    /// Whether device memory that HIP knows is a mapping: the runtime has neither allocated, locked
    /// nor imported it. HIP's own call for a mapping's handle crashes on any other memory.
    pub(crate) fn is_mapping(&self, addr: usize) -> Result<bool, Refusal> {
        Ok(!(POINTER_TYPE_HSA..=POINTER_TYPE_IPC).contains(&self.describe(addr)?.pointer_type))
    }

    /// Has an event published when `range`, a whole allocation, is freed. The runtime refuses what
    /// is not in its own map of allocations.
    pub(crate) fn report_free(&self, range: AddrRange) -> bool {
        /// On the event path. The length travels as the user data, so there is nothing to free.
        extern "C" fn freed(start: usize, len: usize) {
            notify(Event::new(AddrRange::saturating(start, len), Cause::Freed));
        }
        // SAFETY: the monitor keeps this code loaded before it prepares an allocation.
        unsafe { (self.on_free)(range.start(), freed, range.len()) == 0 }
    }

    /// Exports a range that lies inside one allocation.
    pub(crate) fn dma_buf(&self, range: AddrRange) -> Result<DmaBuf, Refusal> {
        let export =
            self.export.ok_or(Refusal::new("exporting a dma-buf needs ROCm 5.6 or later"))?;
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the runtime writes an offset and a descriptor, which is then ours.
        unsafe {
            match export(range.start(), range.len(), &mut fd, &mut offset) {
                0 => adopt_dma_buf(fd, offset),
                status => Err(failed("hsa_amd_portable_export_dmabuf", status)),
            }
        }
    }
}

fn failed(function: &str, status: Status) -> Refusal {
    refusal!("{function} failed with error {status:#x}")
}
