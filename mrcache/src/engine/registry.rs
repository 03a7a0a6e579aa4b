//! A cache's registrar as its misses use it: timed, and asked again after relief.

use super::host::renew_exit_handler;
use super::relief::Relief;
use super::store::Store;
use crate::base::time::timed;
use crate::books::{Backend, Draft, Registered};
use crate::registrar::{Capabilities, Failure, Request, Shortage, note_device_registration};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// So many of a cache's first registrations are timed exactly, and the rest by the coarse clock.
const TIMED_EXACTLY: u32 = 1024;

pub(super) struct Registry {
    backend: Arc<dyn Backend>,
    device: Capabilities,
    /// How many registrations have been timed exactly.
    timed: AtomicU32,
}

impl Registry {
    /// A forked child adds no exit handler, as it may have inherited their lock.
    pub(super) fn new(backend: Arc<dyn Backend>, device: Capabilities, is_inherited: bool) -> Self {
        Self { backend, device, timed: u32::from(is_inherited).into() }
    }

    #[inline]
    pub(super) fn device(&self) -> &Capabilities {
        &self.device
    }

    /// Whether the kernel charges a registration of this memory to the lock limit.
    #[inline]
    pub(super) fn is_locked(&self, request: &Request) -> bool {
        request.origin().device().is_none() || self.backend.locks_device_memory()
    }

    /// Calls the registrar. If it has run out and there is a `relief`, unpins other memory and
    /// tries again.
    #[inline(always)]
    pub(super) fn register(
        &self,
        store: &'static Store,
        mut draft: Draft,
        mut relief: Option<&mut Relief>,
    ) -> Result<Registered, (Draft, Failure)> {
        loop {
            let unpins = store.commons().unpins();
            let is_timed = self.timed.load(Relaxed) < TIMED_EXACTLY;
            let is_first = is_timed && self.timed.fetch_add(1, Relaxed) == 0;
            let (outcome, time) = timed(is_timed, || draft.register(&*self.backend));
            store.count_registering(time);
            if is_first {
                renew_exit_handler(); // Many registrars set themselves up on their first call.
            }
            let failure;
            (draft, failure) = match outcome {
                Ok(registered) => {
                    registered.is_on_device().then(note_device_registration);
                    return Ok(registered);
                }
                Err(refused) => refused,
            };
            if !relief
                .as_mut()
                .is_some_and(|relief| self.relieve(store, relief, &draft, &failure, unpins))
            {
                return Err((draft, failure));
            }
        }
    }

    #[cold]
    fn relieve(
        &self,
        store: &'static Store,
        relief: &mut Relief,
        draft: &Draft,
        failure: &Failure,
        unpins: u64,
    ) -> bool {
        let request = draft.request();
        let Some(shortage) = failure.shortage(&request, self.is_locked(&request)) else {
            return false;
        };
        // Verbs says `ENOMEM` for a full table too. The count includes the draft.
        let is_full = |most: usize| store.counters().registrations > most as u64;
        let shortage =
            if self.device.most().is_some_and(is_full) { Shortage::Slots } else { shortage };
        relief.relieve(store, shortage, request.range().len(), unpins)
    }
}
