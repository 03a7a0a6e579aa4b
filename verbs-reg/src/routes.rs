//! The two ways into a NIC: a dma-buf, which only GPU memory has, and an address.

use crate::{Domain, Region};
use mrcache::monitor::Refusal;
use mrcache::{AddrRange, DmaBuf};
use mrcache_process::heap;
use std::ffi::c_uint;
use std::{fmt, io};

/// The way that a registration took. The kernel charges only an address to the lock limit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    DmaBuf,
    Address,
}

/// What each route answered to a request that none of them took.
pub(crate) struct Refused<'a> {
    /// `None` for host memory.
    dma_buf: Option<NoDmaBuf<'a>>,
    address: io::Error,
}

enum NoDmaBuf<'a> {
    NotExported(&'a Refusal),
    OldLibrary,
    Failed(io::Error),
}

/// Registers `range` through its dma-buf, or else by its address. GPU memory has an address that
/// the kernel accepts only if a peer-memory module is loaded.
///
/// `export` is `None` for host memory. One export serves every domain, since the kernel takes its
/// own reference.
pub(crate) fn register<'a>(
    domain: &Domain,
    range: AddrRange,
    export: Option<&'a Result<DmaBuf, Refusal>>,
    flags: c_uint,
) -> Result<(Region, Route), Refused<'a>> {
    let dma_buf = match export {
        None => None,
        Some(Err(refusal)) => Some(NoDmaBuf::NotExported(refusal)),
        Some(Ok(dma_buf)) => match Region::register_dmabuf(domain, range, dma_buf, flags) {
            Some(Ok(region)) => return Ok((region, Route::DmaBuf)),
            Some(Err(error)) => Some(NoDmaBuf::Failed(error)),
            None => Some(NoDmaBuf::OldLibrary),
        },
    };
    match Region::register(domain, range, flags) {
        Ok(region) => Ok((region, Route::Address)),
        Err(address) => Err(Refused { dma_buf, address }),
    }
}

impl Refused<'_> {
    /// The answer of `ibv_reg_dmabuf_mr`, if that was called.
    pub(crate) fn dma_buf_errno(&self) -> Option<i32> {
        match &self.dma_buf {
            Some(NoDmaBuf::Failed(error)) => error.raw_os_error(),
            _ => None,
        }
    }

    /// The answer of `ibv_reg_mr`.
    pub(crate) fn address_errno(&self) -> i32 {
        self.address.raw_os_error().unwrap_or(libc::EIO)
    }
}

impl fmt::Display for Refused<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.dma_buf {
            None => {}
            Some(NoDmaBuf::NotExported(refusal)) => write!(f, "no dma-buf: {refusal}; ")?,
            Some(NoDmaBuf::OldLibrary) => {
                f.write_str(
                    "ibv_reg_dmabuf_mr: this libibverbs lacks it, and rdma-core 34 has it; ",
                )?;
            }
            Some(NoDmaBuf::Failed(error)) => {
                write!(f, "ibv_reg_dmabuf_mr: {}; ", heap::shown(error))?;
            }
        }
        f.write_str("ibv_reg_mr")
    }
}
