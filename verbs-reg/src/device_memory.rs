//! Registering GPU memory: through a dma-buf, or else through a peer-memory module.

use crate::{Domain, Region};
use mrcache::monitor::Refusal;
use mrcache::{DmaBuf, MemoryKind, RegistrarError, Request};
use std::ffi::c_uint;

/// `export` is the request's. One serves every domain, as the kernel takes its own reference.
pub fn register(
    domain: &Domain,
    request: &Request,
    export: &Result<DmaBuf, Refusal>,
    flags: c_uint,
) -> Result<Region, RegistrarError> {
    let (dmabuf_errno, no_dmabuf) = match export {
        Ok(dmabuf) => match Region::register_dmabuf(domain, request.range(), dmabuf, flags) {
            Ok(region) => return Ok(region),
            Err(error) => (error.raw_os_error(), format!("ibv_reg_dmabuf_mr: {error}")),
        },
        Err(refusal) => (None, format!("export: {refusal}")),
    };
    let no_peer = match Region::register(domain, request.range(), flags) {
        Ok(region) => return Ok(region),
        Err(error) => error,
    };
    // A route that exists and is full must say so, for the cache then evicts and retries.
    let is_full = |errno: &i32| matches!(*errno, libc::ENOMEM | libc::ENOSPC | libc::EAGAIN);
    let full = [dmabuf_errno, no_peer.raw_os_error()].into_iter().flatten().find(is_full);
    let kind = request.location().kind;
    let advice = match kind {
        _ if full.is_some() => "the NIC or the GPU has no room to map it",
        MemoryKind::Cuda => {
            "it needs either Linux 5.12, a NIC driver with dma-buf support and NVIDIA's open \
             kernel module, or the nvidia-peermem module"
        }
        _ => {
            "it needs either Linux 5.12 and NIC and GPU drivers with dma-buf support, or both \
             drivers built with peer-memory support"
        }
    };
    Err(RegistrarError::new(
        full.unwrap_or(libc::EOPNOTSUPP),
        format!(
            "{kind} memory registers neither as a dma-buf ({no_dmabuf}) nor as peer memory \
             (ibv_reg_mr: {no_peer}); {advice}"
        ),
    ))
}
