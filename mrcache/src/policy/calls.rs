//! The calls to a registrar, with its key type erased and its panics caught.
//!
//! Each call is made through a token that is handed out under the lock. The token stands
//! for the sole right to make that call on that entry, so no lock is needed while it runs.
#![expect(unsafe_code, reason = "it moves keys in and out of entries")]

use crate::index::{Entry, Hold};
use crate::registrar::{Failure, Registrar, RegistrarError, Request};
use crate::terms::{Error, ErrorKind};
use mrcache_process::heap::NoMemory;
use mrcache_watch::Watch;
use std::cell::Cell;
use std::ptr::NonNull;

/// A registrar of any type. Every entry that it is given belongs to a cache that was opened on it.
pub(crate) trait AnyRegistrar: Send + Sync {
    /// # Safety
    /// Nobody else uses the entry's key, and it has none.
    unsafe fn register(&self, entry: &Entry, request: &Request) -> Result<(), Failure>;

    /// # Safety
    /// The entry has a key, and keeps it meanwhile.
    unsafe fn retired(&self, entry: &Entry) -> Result<(), Failure>;

    /// # Safety
    /// Nobody else uses the entry's key, which this takes.
    unsafe fn deregister(&self, entry: &Entry) -> Result<(), Failure>;

    fn locks_device_memory(&self) -> bool;

    fn uses_only_dmabufs(&self) -> bool;
}

impl From<NoMemory> for Failure {
    fn from(_: NoMemory) -> Self {
        RegistrarError::new(libc::ENOBUFS, "no memory for the key").into()
    }
}

impl<R: Registrar> AnyRegistrar for R {
    unsafe fn register(&self, entry: &Entry, request: &Request) -> Result<(), Failure> {
        let register = || Failure::catch(|| Registrar::register(self, request));
        // SAFETY: the caller's promise.
        unsafe { entry.key().fill(register) }
    }

    unsafe fn retired(&self, entry: &Entry) -> Result<(), Failure> {
        // SAFETY: the caller's promise, and `register` stored a key of this type.
        let key: &R::Key = unsafe { entry.key().get() };
        Failure::catch(|| {
            Registrar::retired(self, key, &entry.record().request.get().without_loans());
            Ok(())
        })
    }

    unsafe fn deregister(&self, entry: &Entry) -> Result<(), Failure> {
        // SAFETY: the caller's promise, and `register` stored a key of this type.
        let key: R::Key = unsafe { entry.key().take() };
        let buffers = entry.record().kept_buffers.take();
        Failure::catch(|| {
            Registrar::deregister(self, key)?;
            // No device can reach them any more. After a failure one may, so they are leaked.
            buffers.for_each(drop);
            Ok(())
        })
    }

    fn locks_device_memory(&self) -> bool {
        Failure::catch(|| Ok(Registrar::locks_device_memory(self))).unwrap_or(true)
    }

    fn uses_only_dmabufs(&self) -> bool {
        Failure::catch(|| Ok(Registrar::uses_only_dmabufs(self))).unwrap_or(false)
    }
}

/// The hold of the miss that has made a pending entry, and its right to register that entry.
#[must_use]
pub(crate) struct Pending {
    hold: Hold,
    is_listed: bool,
    has_key: bool,
}

impl Pending {
    /// `entry` has just begun its life. One that `is_listed` is in the table.
    pub(super) fn new(entry: &'static Entry, is_listed: bool) -> Self {
        Self { hold: Hold::counted(entry), is_listed, has_key: false }
    }

    #[inline]
    pub(crate) fn entry(&self) -> &'static Entry {
        self.hold.entry()
    }

    /// Calls the registrar of the entry's cache. After a failure it may be called again.
    #[inline]
    pub(crate) fn register(&mut self, registrar: &dyn AnyRegistrar) -> Result<(), Failure> {
        if !self.has_key {
            let entry = self.entry();
            // SAFETY: nobody else looks at a pending entry's key. It is held, so its request stays.
            unsafe { registrar.register(entry, &*entry.record().request.as_ptr())? };
            self.has_key = true;
        }
        Ok(())
    }

    /// Lets hits have the registered entry, unless an event has hit it first.
    #[inline]
    pub(crate) fn go_live(self, watch: &mut Watch) -> Result<Hold, Self> {
        self.entry().record().watch.swap(Cell::from_mut(watch));
        if self.has_key && self.entry().life().go_live() { Ok(self.hold) } else { Err(self) }
    }

    pub(super) fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub(super) fn has_key(&self) -> bool {
        self.has_key
    }

    pub(super) fn into_hold(self) -> Hold {
        self.hold
    }
}

/// The calls that are due on one retired entry. The backlog must hear when they have been made.
#[must_use]
pub(crate) struct Task {
    pub(super) entry: &'static Entry,
    /// Call `retired`. The entry is queued or claimed, and in no queue from which it could be taken.
    notifies: bool,
    /// Call `deregister`. The entry is claimed, or is uncached and has no holder.
    deregisters: bool,
    /// The cache keeps its registrar for as long as it has an entry. `None` once the task has run.
    registrar: Option<NonNull<dyn AnyRegistrar>>,
}

impl Task {
    /// `registrar` is that of the entry's cache. An entry that `is_claimed` is deregistered.
    #[inline]
    pub(super) fn new(
        entry: &'static Entry,
        is_claimed: bool,
        registrar: Option<&(dyn AnyRegistrar + 'static)>,
    ) -> Self {
        let notifies = entry.record().calls.needs_retired.replace(false);
        Self { entry, notifies, deregisters: is_claimed, registrar: registrar.map(NonNull::from) }
    }

    /// The length of its entry.
    pub(crate) fn len(&self) -> usize {
        self.entry.len()
    }

    /// Whether it unpins, and does not just tell the registrar of a retirement.
    pub(crate) fn deregisters(&self) -> bool {
        self.deregisters
    }

    /// Makes the calls. The deregistration is left for later unless it `may_go_on` by then.
    #[inline]
    pub(crate) fn run(&mut self, may_go_on: impl FnOnce() -> bool) -> Result<(), Error> {
        let (entry, range) = (self.entry, self.entry.range());
        // SAFETY: the entry is not freed before the task has ended, and so neither is the registrar.
        let Some(registrar) = self.registrar.take().map(|it| unsafe { it.as_ref() }) else {
            return Ok(());
        };
        // SAFETY: nobody can take the key.
        if self.notifies && unsafe { registrar.retired(entry) }.is_err() {
            mrcache_log::warn!(%range, "the registrar panicked on a retirement");
        }
        self.deregisters = self.deregisters && may_go_on();
        if !self.deregisters {
            return Ok(());
        }
        mrcache_log::debug!(%range, "deregistering");
        // SAFETY: nobody else can reach the key.
        let outcome = unsafe { registrar.deregister(entry) };
        drop(entry.record().watch.take());
        outcome.map_err(|failure| {
            let error =
                failure.into_error(ErrorKind::RegistrarFailed, "cannot be deregistered").on(range);
            mrcache_log::warn!(%error, "a deregistration failed");
            error
        })
    }
}
