//! Work requests and their completions.

use crate::sys;
use std::io;

/// Registered bytes in this process.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    /// The first address.
    pub addr: usize,
    /// The size in bytes.
    pub len: usize,
    /// The local key of a registration that covers them.
    pub lkey: u32,
}

/// Registered bytes in the peer.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// The first address.
    pub addr: u64,
    /// The remote key of a registration that covers them.
    pub rkey: u32,
}

/// How a work request ended. After any error the queue pair is of no more use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It succeeded.
    Success,
    /// The local key does not allow it.
    LocalProtectionError,
    /// The remote key does not allow it.
    RemoteAccessError,
    /// An earlier request failed.
    Flushed,
    /// Another value of `enum ibv_wc_status`.
    Other(u32),
}

/// A finished work request.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// As it was posted.
    pub wr_id: u64,
    /// How it ended.
    pub status: Status,
    /// For a receive, how many bytes came.
    pub len: usize,
}

impl Completion {
    /// Turns any status but success into an error.
    pub fn check(self) -> io::Result<Self> {
        match self.status {
            Status::Success => Ok(self),
            status => Err(io::Error::other(format!("an RDMA transfer failed: {status:?}"))),
        }
    }

    pub(crate) fn from_wc(wc: &sys::Wc) -> Self {
        let status = match wc.status {
            sys::WC_SUCCESS => Status::Success,
            sys::WC_LOC_PROT_ERR => Status::LocalProtectionError,
            sys::WC_REM_ACCESS_ERR => Status::RemoteAccessError,
            sys::WC_WR_FLUSH_ERR => Status::Flushed,
            other => Status::Other(other),
        };
        Self { wr_id: wc.wr_id, status, len: wc.byte_len as usize }
    }
}

impl Local {
    pub(crate) fn to_sge(self) -> io::Result<sys::Sge> {
        let too_long = |_| io::Error::other("one work request cannot move 4 GiB");
        let length = self.len.try_into().map_err(too_long)?;
        Ok(sys::Sge { addr: self.addr as u64, length, lkey: self.lkey })
    }
}
