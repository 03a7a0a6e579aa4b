//! The judge that has an RDMA device read through a key, and write what it saw to a second buffer.

use crate::Judge;
use mrcache::{Access, AddrRange, Registrar, Request};
use mrcache_rc::{Local, QueuePair, Remote};
use std::error::Error;
use std::slice;
use std::sync::Mutex;
use testkit::{Pages, page_size};
use verbs_reg::{Domain, Key, Verbs};

/// The landing buffer counts against the lock limit, so it is small.
const LANDING_LEN: usize = 64 << 10;

/// Judges the pins of the [`Verbs`] that it was opened with, on the first device.
pub struct VerbsJudge {
    /// The sending end. The lock also covers the landing buffer.
    sender: Mutex<QueuePair>,
    _receiver: QueuePair,
    landing: Pages,
    landing_key: Option<Key>,
    /// Registers the landing buffer, which no cache knows.
    registrar: Verbs,
}

impl VerbsJudge {
    fn connect() -> Result<(Self, Verbs), Box<dyn Error>> {
        let domain = Domain::open_first()?;
        let (sender, _receiver) = QueuePair::pair(&domain, &domain)?;
        let (registrar, landing) =
            (Verbs::new(domain.clone()), Pages::new(LANDING_LEN / page_size()));
        let range = AddrRange::saturating(landing.addr, landing.len);
        let landing_key = Some(registrar.register(&Request::new(range, Access::REMOTE_WRITE))?);
        let judge = Self { sender: Mutex::new(sender), _receiver, landing, landing_key, registrar };
        Ok((judge, Verbs::new(domain)))
    }
}

impl Judge for VerbsJudge {
    type Registrar = Verbs;

    fn open() -> Result<(Self, Verbs), String> {
        Self::connect().map_err(|why| why.to_string())
    }

    fn read(&self, _: &Verbs, key: &Key, addr: usize, len: usize) -> Vec<u8> {
        let rkey = self.landing_key.as_ref().expect("only the drop takes it").rkey();
        let to = Remote { addr: self.landing.addr as u64, rkey };
        let mut seen = Vec::with_capacity(len);
        let sender = self.sender.lock().expect("no transfer has failed");
        while seen.len() < len {
            let chunk = LANDING_LEN.min(len - seen.len());
            let from = Local { addr: addr + seen.len(), len: chunk, lkey: key.lkey() };
            // SAFETY: the caller has borrowed the source. We hold the lock on the landing buffer,
            // and read it only once the write has completed.
            unsafe {
                sender.post_write(0, from, to).expect("the write is posted");
                sender.wait().and_then(|done| done.check()).expect("the write succeeds");
                seen.extend_from_slice(slice::from_raw_parts(to.addr as *const u8, chunk));
            }
        }
        seen
    }
}

impl Drop for VerbsJudge {
    fn drop(&mut self) {
        // A forked child is refused, as it must be.
        let _ = self.landing_key.take().map(|key| self.registrar.deregister(key));
    }
}
