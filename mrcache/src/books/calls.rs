//! The calls to a registrar, with its key type erased and its panics caught.
//!
//! Each call is made through a token that the books hand out under their lock. The token stands
//! for the sole right to make that call on that entry, so no lock is needed while it runs.
#![expect(unsafe_code, reason = "it moves keys in and out of entries")]

use super::part::Part;
use super::profile::Profile;
use crate::index::{Entry, Hold};
use crate::registrar::{Failure, Registrar, RegistrarError, Request};
use crate::terms::{Error, ErrorKind};
use mrcache_process::heap::NoMemory;
use std::sync::Arc;

/// A registrar. Every entry that it is given belongs to books that were opened on it.
pub(crate) trait Backend: Send + Sync {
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
}

impl From<NoMemory> for Failure {
    fn from(_: NoMemory) -> Self {
        RegistrarError::new(libc::ENOBUFS, "no memory for the key").into()
    }
}

impl<R: Registrar> Backend for R {
    unsafe fn register(&self, entry: &Entry, request: &Request) -> Result<(), Failure> {
        let register = || Failure::catch(|| Registrar::register(self, request));
        // SAFETY: the caller's promise.
        unsafe { entry.key().fill(register) }
    }

    unsafe fn retired(&self, entry: &Entry) -> Result<(), Failure> {
        // SAFETY: the caller's promise, and `register` stored a key of this type.
        let key: &R::Key = unsafe { entry.key().get() };
        Failure::catch(|| {
            Registrar::retired(self, key, &Profile::of(entry).request().without_loans());
            Ok(())
        })
    }

    unsafe fn deregister(&self, entry: &Entry) -> Result<(), Failure> {
        // SAFETY: the caller's promise, and `register` stored a key of this type.
        let key: R::Key = unsafe { entry.key().take() };
        Failure::catch(|| Registrar::deregister(self, key))
    }

    fn locks_device_memory(&self) -> bool {
        Failure::catch(|| Ok(Registrar::locks_device_memory(self))).unwrap_or(true)
    }
}

/// A placeholder that has no key yet, with the hold of the miss that has made it.
#[must_use]
pub(crate) struct Draft(Hold);

/// A placeholder that has its key.
#[must_use]
pub(crate) struct Registered(Hold);

impl Draft {
    /// `entry` has just begun its life.
    pub(super) fn new(entry: &'static Entry) -> Self {
        Self(Hold::counted(entry))
    }

    pub(super) fn into_hold(self) -> Hold {
        self.0
    }

    pub(crate) fn request(&self) -> Request {
        Profile::of(self.0.entry()).request()
    }

    /// Calls the registrar of the entry's books.
    #[inline]
    pub(crate) fn register(self, backend: &dyn Backend) -> Result<Registered, (Self, Failure)> {
        let entry = self.0.entry();
        // SAFETY: nobody looks at a placeholder's key, and there is one draft of it. The entry is
        // held, so its request stays.
        match unsafe { backend.register(entry, &*Profile::of(entry).request_in_place()) } {
            Ok(()) => Ok(Registered(self.0)),
            Err(failure) => Err((self, failure)),
        }
    }
}

impl Registered {
    pub(super) fn entry(&self) -> &'static Entry {
        self.0.entry()
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        Profile::of(self.entry()).is_on_device()
    }

    /// Lets hits have the entry, unless an event has spoiled it.
    #[inline]
    pub(crate) fn go_live(self) -> Result<Hold, Self> {
        if self.entry().life().go_live() { Ok(self.0) } else { Err(self) }
    }

    pub(super) fn into_hold(self) -> Hold {
        self.0
    }
}

/// What a chore asks of the registrar.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub(super) entry: &'static Entry,
    /// Call `retired`. The entry is queued or claimed, and in no queue from which it could be taken.
    pub(super) tells: bool,
    /// Call `deregister`. The entry is claimed, or is uncached and has no holder.
    pub(super) deregisters: bool,
}

/// Calls that are due on a retired entry. The books must hear when they have been made.
#[must_use]
pub(crate) struct Chore {
    task: Task,
    backend: Arc<dyn Backend>,
}

/// A chore that has been run.
#[must_use]
pub(crate) struct Done {
    task: Task,
    result: Result<(), Error>,
}

impl Chore {
    pub(super) fn new(task: Task, backend: Arc<dyn Backend>) -> Self {
        Self { task, backend }
    }

    /// The length of its entry.
    pub(crate) fn len(&self) -> usize {
        self.task.entry.range().len()
    }

    /// Whether it unpins, and does not just tell the registrar of a retirement.
    pub(crate) fn deregisters(&self) -> bool {
        self.task.deregisters
    }

    /// Makes the calls. The deregistration is left for later unless it `may_go_on` by then.
    #[inline]
    pub(crate) fn run(self, may_go_on: impl FnOnce() -> bool) -> Done {
        let (Task { entry, tells, deregisters }, range) = (self.task, self.task.entry.range());
        // SAFETY: the task says that nobody can take the key.
        if tells && unsafe { self.backend.retired(entry) }.is_err() {
            mrcache_log::warn!(%range, "the registrar panicked on a retirement");
        }
        if !deregisters || !may_go_on() {
            return Done { task: Task { deregisters: false, ..self.task }, result: Ok(()) };
        }
        mrcache_log::debug!(%range, "deregistering");
        // SAFETY: the task says that nobody else can reach the key.
        let result = unsafe { self.backend.deregister(entry) }.map_err(|failure| {
            let error =
                failure.into_error(ErrorKind::RegistrarFailed, "cannot be deregistered").on(range);
            mrcache_log::warn!(%error, "a deregistration failed");
            error
        });
        Done { task: self.task, result }
    }
}

impl Done {
    /// The calls that were made.
    pub(super) fn task(&self) -> Task {
        self.task
    }

    pub(crate) fn is_deregistration(&self) -> bool {
        self.task.deregisters
    }

    pub(super) fn has_failed(&self) -> bool {
        self.result.is_err()
    }

    /// An error's text may be on the heap, so this is not for under the lock.
    pub(crate) fn into_result(self) -> Result<(), Error> {
        self.result
    }
}
