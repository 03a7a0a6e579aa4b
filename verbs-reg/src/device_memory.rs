//! Registering GPU memory: through a dma-buf, or else through a peer-memory module.

use crate::{Domain, Region};
use monitor_core::internal::heap;
use mrcache::monitor::Refusal;
use mrcache::{DmaBuf, MemoryKind, RegistrarError, Request};
use std::ffi::c_uint;
use std::fmt;

/// `export` is the request's. One serves every domain, as the kernel takes its own reference.
pub fn register(
    domain: &Domain,
    request: &Request,
    export: &Result<DmaBuf, Refusal>,
    flags: c_uint,
) -> Result<Region, RegistrarError> {
    let as_dmabuf = |dmabuf| Region::register_dmabuf(domain, request.range(), dmabuf, flags);
    let no_dmabuf = match export.as_ref().map(as_dmabuf) {
        Ok(Some(Ok(region))) => return Ok(region),
        failure => failure.map(|called| called.and_then(Result::err)),
    };
    let dmabuf_errno = no_dmabuf.as_ref().ok().and_then(|error| error.as_ref()?.raw_os_error());
    let no_dmabuf = fmt::from_fn(|f| match &no_dmabuf {
        Err(refusal) => write!(f, "export: {refusal}"),
        Ok(None) => f.write_str("ibv_reg_dmabuf_mr: this libibverbs lacks it; rdma-core 34 has it"),
        Ok(Some(error)) => write!(f, "ibv_reg_dmabuf_mr: {}", heap::shown(error)),
    });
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
        heap::text(format_args!(
            "{kind} memory registers neither as a dma-buf ({no_dmabuf}) nor as peer memory \
             (ibv_reg_mr: {}); {advice}",
            heap::shown(&no_peer)
        )),
    ))
}
