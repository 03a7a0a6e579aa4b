//! The part to copy: zero-copy rendezvous over a reliable connection.
//!
//! ```text
//! sender                                   receiver
//! acquire(buffer, REMOTE_READ)
//!            --- offer: address, length, rkey --->
//!                                          acquire(buffer, LOCAL_WRITE)
//!            <-------------- RDMA read -----------
//!                                          the read completes: drop the handle
//!            <---------------- done --------------
//! the receive completes: drop the handle
//! ```
//!
//! Each handle rides in the `wr_id` of the request whose completion ends the buffer's use.

use anyhow::{Result, ensure};
use mrcache::{Access, Cache, Handle};
use mrcache_rc::{Local, QueuePair, Remote};
use std::cell::Cell;
use std::io;
use verbs_reg::Verbs;

/// The `wr_id` of a request that carries no handle. A handle's word is never zero.
const NO_HANDLE: u64 = 0;

/// Address, length and rkey, in network byte order.
type Offer = [u64; 3];

/// One end of a connection, which either sends or receives.
pub struct Endpoint {
    /// First, so that it is destroyed before the memory that it may still be using.
    queue_pair: QueuePair,
    in_flight: usize,
    offer: Box<Cell<Offer>>,
    offer_handle: Handle<Verbs>,
}

impl Endpoint {
    /// The sending end of a connected queue pair.
    pub fn sender(queue_pair: QueuePair, cache: &Cache<Verbs>) -> Result<Self> {
        let offer = Box::<Cell<Offer>>::default();
        let offer_handle = cache.acquire(std::slice::from_ref(&*offer), Access::LOCAL_WRITE)?;
        Ok(Self { queue_pair, in_flight: 0, offer, offer_handle })
    }

    /// The receiving end.
    pub fn receiver(queue_pair: QueuePair, cache: &Cache<Verbs>) -> Result<Self> {
        let mut endpoint = Self::sender(queue_pair, cache)?;
        endpoint.expect_offer()?;
        Ok(endpoint)
    }

    /// Returns once the receiver has read `buffer`.
    pub fn send(&mut self, cache: &Cache<Verbs>, buffer: &[u8]) -> Result<()> {
        let handle = cache.acquire(buffer, Access::REMOTE_READ)?;
        let offer = [buffer.as_ptr() as u64, buffer.len() as u64, handle.key().rkey().into()];
        self.offer.set(offer.map(u64::to_be));
        let (done, offer) = (self.control(0), self.control(size_of::<Offer>()));
        // SAFETY: "done" has no bytes.
        self.post(Some(handle), |pair, wr_id| unsafe { pair.post_recv(wr_id, done) })?;
        // SAFETY: the offer is not changed until the send has completed.
        self.post(None, |pair, wr_id| unsafe { pair.post_send(wr_id, offer) })?;
        self.complete_all()
    }

    /// Fills `buffer` with the next message, which must have its length.
    pub fn receive(&mut self, cache: &Cache<Verbs>, buffer: &mut [u8]) -> Result<()> {
        self.complete_all()?;
        let [addr, len, rkey] = self.offer.get().map(u64::from_be);
        ensure!(len == buffer.len() as u64, "expected {} bytes, offered {len}", buffer.len());

        // That is `LOCAL_WRITE`, except on iWARP.
        let access = cache.registrar().domains()[0].read_target_access();
        let handle = cache.acquire(buffer, access)?;
        let lkey = handle.key().lkey();
        let to = Local { addr: buffer.as_mut_ptr() as usize, len: buffer.len(), lkey };
        let from = Remote { addr, rkey: rkey as u32 };
        // SAFETY: the buffer stays borrowed until the read has completed.
        self.post(Some(handle), |pair, wr_id| unsafe { pair.post_read(wr_id, to, from) })?;
        self.complete_all()?;

        self.expect_offer()?;
        let done = self.control(0);
        // SAFETY: "done" has no bytes.
        self.post(None, |pair, wr_id| unsafe { pair.post_send(wr_id, done) })
    }

    fn expect_offer(&mut self) -> Result<()> {
        let offer = self.control(size_of::<Offer>());
        // SAFETY: the offer is not read until the receive has completed.
        self.post(None, |pair, wr_id| unsafe { pair.post_recv(wr_id, offer) })
    }

    fn control(&self, len: usize) -> Local {
        Local { addr: self.offer.as_ptr() as usize, len, lkey: self.offer_handle.key().lkey() }
    }

    fn post(
        &mut self,
        handle: Option<Handle<Verbs>>,
        post: impl FnOnce(&QueuePair, u64) -> io::Result<()>,
    ) -> Result<()> {
        let wr_id = handle.map_or(NO_HANDLE, Handle::into_raw);
        // SAFETY: a request that was not posted will have no completion.
        post(&self.queue_pair, wr_id).inspect_err(|_| unsafe { release(wr_id) })?;
        self.in_flight += 1;
        Ok(())
    }

    fn complete_all(&mut self) -> Result<()> {
        let mut result = Ok(());
        while self.in_flight > 0 {
            let completion = self.queue_pair.wait()?;
            self.in_flight -= 1;
            // SAFETY: each request completes once. One that failed has its `wr_id` too.
            unsafe { release(completion.wr_id) };
            result = result.and(completion.check().map(drop));
        }
        Ok(result?)
    }
}

/// # Safety
///
/// `wr_id` is from [`Endpoint::post`], and is released once.
unsafe fn release(wr_id: u64) {
    if wr_id != NO_HANDLE {
        // SAFETY: the caller's promise.
        drop(unsafe { Handle::<Verbs>::from_raw(wr_id) });
    }
}
