//! Registering a pool outright, and ending that.

use super::instance::Instance;
use super::options::AcquireOptions;
use super::process::{reclaim, store_of};
use super::release::release;
use crate::index::Hold;
use crate::registrar::Request;
use crate::terms::{Error, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;

/// An event that arrives during the registration keeps it out of the table, so it is made again.
const TRIES: usize = 4;

impl Instance {
    /// Makes an entry that no hit checks, and that no limit evicts.
    pub(crate) fn register_pool(
        &self,
        request: &Request,
        options: AcquireOptions,
    ) -> Result<Hold, Error> {
        let refuse = |kind, why| Err(Error::new(kind, why).on(request.range()));
        if let Some(why) = Self::reason_not_to_cache(request, &options) {
            return refuse(ErrorKind::BadOption, why.detail());
        }
        let (mut options, mut obstacle) = (options, "");
        options.is_pool = true;
        self.has_had_pools.store(true, Relaxed);
        for _ in 0..TRIES {
            let hold = self.miss(&mut { *request }, &options, None)?;
            let Some(why) = hold.entry().record().uncached.get() else { return Ok(hold) };
            release(hold);
            obstacle = why.detail();
        }
        refuse(ErrorKind::System, obstacle)
    }
}

/// Retires a pool's entry, and deregisters it unless a handle holds it.
pub(crate) fn deregister_pool(hold: Hold) -> Result<(), Error> {
    let (entry, range) = (hold.entry(), hold.entry().range());
    let Some(store) = store_of(entry) else {
        let message = "the pool belongs to the parent of this forked process";
        return Err(Error::new(ErrorKind::Forked, message).on(range));
    };
    // Its cache may have closed, and no other may take the store over until this is done.
    store.lock().users += 1;
    let life = entry.state().life();
    store.retire(entry);
    release(hold);
    let (outcome, state) = (reclaim(store, false), entry.state());
    store.remove_user();
    if state.life() == life && state.is_retired() {
        let message = "handles still hold the pool; it is deregistered when the last has gone";
        return Err(Error::new(ErrorKind::StillHeld, message).on(range));
    }
    outcome
}
