//! Which flags make a "synchronous" copy wait for its bytes.

use super::shown;
use crate::gpu::{Gpu, code_of};
use crate::rig::{LARGE, LONG_COPY, skip};
use crate::vendor::Vendor;
use anyhow::{Result, ensure};

const NOT_SUPPORTED: i32 = 801;
const CTX_SYNC_MEMOPS: u32 = 0x80;

/// A copy returns early, until `SYNC_MEMOPS` is set on its target. HIP wants it on the source too.
pub fn pointer_flag(gpu: &Gpu) -> Result<()> {
    let (to, from) = (gpu.alloc(LONG_COPY)?, gpu.alloc(LONG_COPY)?);
    let lands = |what| shown(what, gpu.copies_land(to, from, LONG_COPY));
    let without = lands("lands without the flag")?;
    gpu.copy(to, from, LONG_COPY)?;
    gpu.set_sync_memops(to)?;
    shown("an earlier copy is under way once the flag is set", gpu.was_busy())?;
    let on_target = lands("lands with the flag on the target")?;
    gpu.set_sync_memops(from)?;
    let on_both = lands("lands with the flag on both")?;
    ensure!((without, on_target, on_both) == (false, gpu.vendor == Vendor::Cuda, true));
    Ok(())
}

pub fn no_flag_on_mappings(gpu: &Gpu) -> Result<()> {
    let set = |what, addr| code_of(shown(what, gpu.set_sync_memops(addr)));
    let on_mapping = set("on a mapping", gpu.map_many(1, LARGE).or_else(skip)?)?;
    let on_pool = set("on a pool", gpu.alloc_pooled(LARGE).or_else(skip)?)?;
    ensure!(on_mapping == NOT_SUPPORTED && matches!(on_pool, 0 | NOT_SUPPORTED));
    Ok(())
}

/// The context's flag does for mapped memory what a pointer's does for the rest.
pub fn context_flag(gpu: &Gpu) -> Result<()> {
    let to = gpu.map_many(2, LONG_COPY).or_else(skip)?;
    let lands = |what| shown(what, gpu.copies_land(to, to + LONG_COPY, LONG_COPY));
    let without = lands("lands without the flag")?;
    let flags = shown("the context's flags", gpu.context_flags())?;
    let _ = shown("setting the same flags", gpu.set_context_flags(flags));
    gpu.copy(to, to + LONG_COPY, LONG_COPY)?;
    gpu.set_context_flags(CTX_SYNC_MEMOPS)?;
    shown("an earlier copy is under way once the flag is set", gpu.was_busy())?;
    let flags = shown("the context's flags", gpu.context_flags())?;
    let with = lands("lands with the flag")?;
    ensure!(!without && with && flags & CTX_SYNC_MEMOPS != 0);
    Ok(())
}
