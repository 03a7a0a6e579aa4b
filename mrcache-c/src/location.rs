//! Kinds of memory.

use crate::boundary::args::output;
use crate::boundary::codes::MRCACHE_ERR_BAD_ARGUMENT;
use crate::boundary::error::{Failure, guard};
use mrcache::{Location, MemoryKind};
use std::ffi::{c_int, c_void};

/// For `mrcache_acquire_with`: whatever kind the memory turns out to be.
pub const MRCACHE_MEMORY_UNKNOWN: u32 = 0;
/// Ordinary host memory.
pub const MRCACHE_MEMORY_HOST: u32 = 1;
/// Host memory that a GPU driver has pinned. It is cached as host memory.
pub const MRCACHE_MEMORY_PINNED_HOST: u32 = 2;
/// Memory of a CUDA device.
pub const MRCACHE_MEMORY_CUDA: u32 = 3;
/// Memory of a HIP device.
pub const MRCACHE_MEMORY_HIP: u32 = 4;
/// Memory that migrates between host and device. Only a registrar that says so can take it.
pub const MRCACHE_MEMORY_MANAGED: u32 = 5;
/// Memory of any other vendor's device is this plus a number below 65536. Its monitor, or the
/// transport that states the kind, chooses the number. The cache gives it no meaning.
pub const MRCACHE_MEMORY_OTHER: u32 = 65536;

const KINDS: [(u32, MemoryKind); 5] = [
    (MRCACHE_MEMORY_HOST, MemoryKind::Host),
    (MRCACHE_MEMORY_PINNED_HOST, MemoryKind::PinnedHost),
    (MRCACHE_MEMORY_CUDA, MemoryKind::Cuda),
    (MRCACHE_MEMORY_HIP, MemoryKind::Hip),
    (MRCACHE_MEMORY_MANAGED, MemoryKind::Managed),
];

/// The kind that a caller has stated, if any.
#[inline]
pub(crate) fn stated_kind(number: u32) -> Result<Option<MemoryKind>, Failure> {
    let kind = KINDS.into_iter().find(|(known, _)| *known == number).map(|(_, kind)| kind);
    let other = u16::try_from(number.wrapping_sub(MRCACHE_MEMORY_OTHER)).ok();
    let kind = kind.or(other.map(MemoryKind::Other));
    if kind.is_none() && number != MRCACHE_MEMORY_UNKNOWN {
        let text = format_args!("the kind {number} is no MRCACHE_MEMORY_");
        return Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
    }
    Ok(kind)
}

pub(crate) fn kind_and_device(location: Location) -> (u32, i32) {
    let known = KINDS.into_iter().find(|(_, kind)| *kind == location.kind);
    let kind = match location.kind {
        MemoryKind::Other(number) => MRCACHE_MEMORY_OTHER + u32::from(number),
        _ => known.map_or(MRCACHE_MEMORY_UNKNOWN, |(number, _)| number),
    };
    (kind, location.device.map_or(-1, u32::cast_signed))
}

/// Says what `addr` points to: an MRCACHE_MEMORY_ kind, and the driver's ordinal of the device,
/// or -1 for host memory. It asks the GPU drivers that the process is using, and starts none.
/// An address that none of them knows is host memory.
///
/// Ownership: nothing is kept.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_classify(
    addr: *const c_void,
    kind: *mut u32,
    device: *mut i32,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (kind, device) = unsafe {
            (output(kind, "kind", MRCACHE_MEMORY_UNKNOWN)?, output(device, "device", -1)?)
        };
        (*kind, *device) = kind_and_device(mrcache::classify(addr as usize)?);
        Ok(())
    })
}
