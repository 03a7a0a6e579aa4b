//! One end of a reliable connection.

use crate::address::Port;
use crate::sys::{self, AhAttr, Context, Library, Opaque, QpAttr, check, non_null};
use crate::{Address, Completion, Local, Remote};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use std::{io, process, thread};
use verbs_reg::Domain;

/// A queue pair with a completion queue of its own. Every request gets a completion.
///
/// Posting is unsafe as the NIC reads or writes the bytes, behind the compiler's back, until then.
pub struct QueuePair {
    library: Library,
    context: *mut Context,
    cq: Opaque,
    qp: *mut sys::Qp,
    port: Port,
    /// A forked child must not destroy its parent's queues.
    owner: u32,
    _domain: Domain,
}

// SAFETY: libibverbs locks its queues itself.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// How many sends, reads and writes may be in flight; and how many receives.
    pub const DEPTH: u32 = 64;

    /// A queue pair on the device's first active port. Receives may be posted at once.
    pub fn new(domain: &Domain) -> io::Result<Self> {
        let library = Library::load().map_err(io::Error::other)?;
        // SAFETY: the domain is allocated, so its context is open; we keep a clone of it.
        let this = unsafe {
            let context = (*domain.as_raw().cast::<sys::Pd>()).context;
            let port = Port::find(&library, context)?;
            let cq =
                (library.create_cq)(context, 2 * Self::DEPTH as i32, null_mut(), null_mut(), 0);
            let cq = non_null("ibv_create_cq", cq)?;
            let mut init = sys::QpInitAttr {
                send_cq: cq,
                recv_cq: cq,
                max_send_wr: Self::DEPTH,
                max_recv_wr: Self::DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                qp_type: sys::QPT_RC,
                sq_sig_all: 1,
                ..Default::default()
            };
            let qp = non_null("ibv_create_qp", (library.create_qp)(domain.as_raw(), &mut init))
                .inspect_err(|_| _ = (library.destroy_cq)(cq))?;
            Self { library, context, cq, qp, port, owner: process::id(), _domain: domain.clone() }
        };
        let init = QpAttr {
            qp_state: sys::QPS_INIT,
            port_num: this.port.number,
            qp_access_flags: sys::ACCESS_REMOTE_WRITE
                | sys::ACCESS_REMOTE_READ
                | sys::ACCESS_REMOTE_ATOMIC,
            ..Default::default()
        };
        this.modify(init, sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_ACCESS_FLAGS)?;
        Ok(this)
    }

    /// Two queue pairs, connected to each other.
    pub fn pair(first: &Domain, second: &Domain) -> io::Result<(Self, Self)> {
        let (first, second) = (Self::new(first)?, Self::new(second)?);
        first.connect(second.address())?;
        second.connect(first.address())?;
        Ok((first, second))
    }

    /// The `struct ibv_qp *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.qp.cast()
    }

    /// What the peer passes to its own [`connect`](Self::connect).
    pub fn address(&self) -> Address {
        Address {
            gid: self.port.gid.as_ref().map_or([0; 16], |entry| entry.gid),
            // SAFETY: the queue pair exists.
            qp_num: unsafe { (*self.qp).qp_num },
            lid: self.port.attr.lid,
            mtu: self.port.attr.active_mtu as u16,
        }
    }

    /// Makes the queue pair ready to send. A send waits for ever for the peer to post a receive.
    pub fn connect(&self, peer: Address) -> io::Result<()> {
        let ready_to_receive = QpAttr {
            qp_state: sys::QPS_RTR,
            path_mtu: self.port.attr.active_mtu.min(peer.mtu.into()),
            dest_qp_num: peer.qp_num,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 12, // 0.64 ms
            ah_attr: AhAttr {
                dgid: peer.gid,
                sgid_index: self.port.gid.as_ref().map_or(0, |entry| entry.gid_index as u8),
                hop_limit: 64,
                dlid: peer.lid,
                is_global: self.port.gid.is_some().into(),
                port_num: self.port.number,
                ..Default::default()
            },
            ..Default::default()
        };
        let path = sys::QP_AV | sys::QP_PATH_MTU | sys::QP_DEST_QPN | sys::QP_RQ_PSN;
        self.modify(ready_to_receive, path | sys::QP_MAX_DEST_RD_ATOMIC | sys::QP_MIN_RNR_TIMER)?;
        let ready_to_send = QpAttr {
            qp_state: sys::QPS_RTS,
            max_rd_atomic: 4,
            timeout: 18, // 1 s
            retry_cnt: 7,
            rnr_retry: 7, // For ever.
            ..Default::default()
        };
        let retries = sys::QP_TIMEOUT | sys::QP_RETRY_CNT | sys::QP_RNR_RETRY;
        self.modify(ready_to_send, retries | sys::QP_SQ_PSN | sys::QP_MAX_QP_RD_ATOMIC)
    }

    /// Sends `from` to the peer's next receive.
    ///
    /// # Safety
    ///
    /// Nothing writes to `from` until the request completes.
    pub unsafe fn post_send(&self, wr_id: u64, from: Local) -> io::Result<()> {
        self.post(wr_id, sys::WR_SEND, from, Remote { addr: 0, rkey: 0 })
    }

    /// Writes `from` into the peer's memory.
    ///
    /// # Safety
    ///
    /// Nothing writes to `from`, or uses `to`, until the request completes.
    pub unsafe fn post_write(&self, wr_id: u64, from: Local, to: Remote) -> io::Result<()> {
        self.post(wr_id, sys::WR_RDMA_WRITE, from, to)
    }

    /// Reads the peer's memory into `to`.
    ///
    /// # Safety
    ///
    /// Nothing uses `to`, or writes to `from`, until the request completes.
    pub unsafe fn post_read(&self, wr_id: u64, to: Local, from: Remote) -> io::Result<()> {
        self.post(wr_id, sys::WR_RDMA_READ, to, from)
    }

    /// Offers `to` for the peer's next send.
    ///
    /// # Safety
    ///
    /// Nothing uses `to` until the request completes.
    pub unsafe fn post_recv(&self, wr_id: u64, to: Local) -> io::Result<()> {
        let mut sge = to.to_sge()?;
        let mut request = sys::RecvWr { wr_id, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the queue pair exists, and the request is copied before the call returns.
        let status = unsafe { ((*self.context).post_recv)(self.qp, &mut request, &mut null_mut()) };
        check("ibv_post_recv", status)
    }

    /// The next completion, if there is one.
    pub fn poll(&self) -> io::Result<Option<Completion>> {
        let mut wc = sys::Wc::default();
        // SAFETY: the queue exists, and there is room for one completion.
        match unsafe { ((*self.context).poll_cq)(self.cq, 1, &mut wc) } {
            0 => Ok(None),
            1 => Ok(Some(Completion::from_wc(&wc))),
            status => Err(io::Error::other(format!("ibv_poll_cq returned {status}"))),
        }
    }

    /// Polls for the next completion, which may report a failure, for at most a minute.
    pub fn wait(&self) -> io::Result<Completion> {
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(60) {
            match self.poll()? {
                Some(completion) => return Ok(completion),
                None => thread::yield_now(),
            }
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, "no work request completed within a minute"))
    }

    fn post(&self, wr_id: u64, opcode: u32, local: Local, remote: Remote) -> io::Result<()> {
        let mut sge = local.to_sge()?;
        let mut request = sys::SendWr {
            wr_id,
            sg_list: &mut sge,
            num_sge: 1,
            opcode,
            remote_addr: remote.addr,
            rkey: remote.rkey,
            ..Default::default()
        };
        // SAFETY: as in `post_recv`. Our callers' callers answer for the bytes.
        let status = unsafe { ((*self.context).post_send)(self.qp, &mut request, &mut null_mut()) };
        check("ibv_post_send", status)
    }

    fn modify(&self, mut attr: QpAttr, mask: u32) -> io::Result<()> {
        let mask = (mask | sys::QP_STATE) as i32;
        // SAFETY: the queue pair exists.
        check("ibv_modify_qp", unsafe { (self.library.modify_qp)(self.qp, &mut attr, mask) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.owner == process::id() {
            // SAFETY: both are ours, and the queue pair goes before the queue that it uses.
            unsafe {
                (self.library.destroy_qp)(self.qp);
                (self.library.destroy_cq)(self.cq);
            }
        }
    }
}
