//! A connection whose `send` and `receive` are safe to call and safe to cancel.

use anyhow::{Context, Result};
use bytes::Bytes;
use mrcache::{Access, Buffer, Cache, Config, Owned, Spare};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{AddressHandleAttribute, GidType};
use sideway::ibverbs::completion::{
    BasicCompletionQueue, GenericCompletionQueue, PollCompletionQueueError, WorkCompletionStatus,
};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::{DeviceContext, Mtu};
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState,
    SetScatterGatherEntry, WorkRequestFlags,
};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use tokio::sync::oneshot;
use verbs_reg::{Domain, Verbs};

/// Owns a request's buffer, and is called with the outcome and the number of bytes received.
type OnCompletion = Box<dyn FnOnce(io::Result<usize>)>;

pub struct Connection {
    queue_pair: RefCell<BasicQueuePair>,
    completions: Arc<BasicCompletionQueue>,
    /// By the ID of the work request.
    in_flight: RefCell<HashMap<u64, OnCompletion>>,
    next_id: Cell<u64>,
    cache: Cache<Verbs>,
}

impl Connection {
    pub fn to_itself() -> Result<Self> {
        let device = DeviceList::new()?.get(0).context("there is no RDMA device")?.open()?;
        let (pd, completions) = (device.alloc_pd()?, device.create_cq_builder().build()?);
        // SAFETY: the domain stays allocated for as long as a clone of sideway's `Arc` lives.
        let domain = unsafe { Domain::from_owner(pd.pd().as_ptr().cast(), pd.clone()) }?;
        // A default of this library's, which the user's MRCACHE_MAX_BYTES overrides.
        let config = Config::from_env()?.with_options("max_bytes?=4M")?;
        let cache = Cache::new(Verbs::new(domain), config)?;

        let queue = GenericCompletionQueue::from(completions.clone());
        let mut queue_pair =
            pd.create_qp_builder().setup_send_cq(queue.clone()).setup_recv_cq(queue).build()?;
        connect_to_itself(&mut queue_pair, &device)?;
        let (in_flight, next_id) = Default::default();
        Ok(Self { queue_pair: queue_pair.into(), completions, in_flight, next_id, cache })
    }

    pub fn cache(&self) -> &Cache<Verbs> {
        &self.cache
    }

    pub async fn send(&self, message: Bytes) -> io::Result<()> {
        let owned = self.cache.acquire_owned(message, Access::LOCAL_READ)?;
        let post = |queue_pair: &mut BasicQueuePair, id, lkey, addr, len| {
            let mut batch = queue_pair.start_post_send();
            let request = batch.construct_wr(id, WorkRequestFlags::Signaled).setup_send();
            // SAFETY: `transfer` keeps the buffer until the completion.
            unsafe { request.setup_sge(lkey, addr, len) };
            batch.post().map_err(io::Error::other)
        };
        self.transfer(owned, post).await.map(drop)
    }

    /// Appends the next message to `buffer`, whose spare capacity must have room for it.
    pub async fn receive(&self, buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        let owned = self.cache.acquire_owned(Spare(buffer), Access::LOCAL_WRITE)?;
        let post = |queue_pair: &mut BasicQueuePair, id, lkey, addr, len| {
            let mut batch = queue_pair.start_post_recv();
            // SAFETY: `transfer` keeps the buffer until the completion.
            unsafe { batch.construct_wr(id).setup_sge(lkey, addr, len) };
            batch.post().map_err(io::Error::other)
        };
        let (Spare(mut buffer), received) = self.transfer(owned, post).await?;
        // SAFETY: the device has written that many bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + received) };
        Ok(buffer)
    }

    /// The connection keeps the buffer, and not the future. So a cancelled request still completes,
    /// and its registration stays cached.
    async fn transfer<B: Buffer>(
        &self,
        owned: Owned<Verbs, B>,
        post: impl FnOnce(&mut BasicQueuePair, u64, u32, u64, u32) -> io::Result<()>,
    ) -> io::Result<(B, usize)> {
        let (id, range) = (self.next_id.replace(self.next_id.get() + 1), owned.range());
        let len = range.len().try_into().map_err(io::Error::other)?;
        post(&mut self.queue_pair.borrow_mut(), id, owned.key().lkey(), range.start() as u64, len)?;
        let (sender, receiver) = oneshot::channel();
        let on_completion = move |outcome: io::Result<usize>| {
            let buffer = owned.into_buffer();
            _ = sender.send(outcome.map(|received| (buffer, received)));
        };
        self.in_flight.borrow_mut().insert(id, Box::new(on_completion));
        receiver.await.map_err(io::Error::other)?
    }

    /// Runs until polling fails. A program that is often idle waits on a completion channel instead.
    pub async fn poll_completions(&self) -> io::Error {
        loop {
            match self.completions.start_poll() {
                Ok(completions) => completions.for_each(|done| {
                    let outcome = match WorkCompletionStatus::from(done.status()) {
                        WorkCompletionStatus::Success => Ok(done.byte_len() as usize),
                        status => Err(io::Error::other(format!("a transfer failed: {status:?}"))),
                    };
                    if let Some(on_completion) = self.in_flight.borrow_mut().remove(&done.wr_id()) {
                        on_completion(outcome);
                    }
                }),
                Err(PollCompletionQueueError::CompletionQueueEmpty) => {}
                Err(failure) => return io::Error::other(failure),
            }
            tokio::task::yield_now().await;
        }
    }
}

fn connect_to_itself(queue_pair: &mut BasicQueuePair, device: &DeviceContext) -> Result<()> {
    const PORT: u8 = 1;
    let gids = device.query_gid_table()?;
    let gid = gids
        .iter()
        .filter(|gid| gid.port_num() == u32::from(PORT))
        .find(|gid| gid.gid_type() != GidType::RoceV2 || !gid.gid().is_unicast_link_local())
        .context("the first port has no address")?;
    let mut address = AddressHandleAttribute::new();
    address
        .setup_port(PORT)
        .setup_dest_lid(device.query_port(PORT)?.lid())
        .setup_grh_src_gid_index(gid.gid_index().try_into()?)
        .setup_grh_dest_gid(&gid.gid())
        .setup_grh_hop_limit(1);
    queue_pair.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::Init)
            .setup_pkey_index(0)
            .setup_port(PORT)
            .setup_access_flags(AccessFlags::LocalWrite),
    )?;
    queue_pair.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::ReadyToReceive)
            .setup_path_mtu(Mtu::Mtu1024)
            .setup_dest_qp_num(queue_pair.qp_number())
            .setup_rq_psn(0)
            .setup_max_dest_read_atomic(0)
            .setup_min_rnr_timer(12)
            .setup_address_vector(&address),
    )?;
    queue_pair.modify(
        QueuePairAttribute::new()
            .setup_state(QueuePairState::ReadyToSend)
            .setup_sq_psn(0)
            .setup_timeout(14)
            .setup_retry_cnt(7)
            .setup_rnr_retry(7)
            .setup_max_read_atomic(0),
    )?;
    Ok(())
}
