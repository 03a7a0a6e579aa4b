//! The registrar.

use crate::error::no_memory;
use crate::key::Room;
use crate::{Domain, Error, Key, Region, device_memory, sys};
use monitor_core::internal::heap;
use mrcache::{Access, Registrar, RegistrarError, Request};
use std::ffi::c_uint;
use std::{fmt, io, slice};

type Notice = dyn Fn(&Key, &Request) + Send + Sync;

/// Registers memory with one protection domain, or with several at once.
///
/// A forked child shares its parent's domains, so there it refuses every request.
pub struct Verbs {
    first: Domain,
    /// All of the domains if there are several, so that a registrar for one allocates nothing.
    several: Vec<Domain>,
    extra_flags: c_uint,
    notice: Option<Box<Notice>>,
}

impl Verbs {
    /// A registrar for one domain.
    pub fn new(domain: Domain) -> Self {
        Self { first: domain, several: Vec::new(), extra_flags: 0, notice: None }
    }

    /// Adds a domain, usually on another NIC. A request is registered with all or with none.
    ///
    /// The kernel charges the pages to the lock limit once for each domain, and the cache counts
    /// them once: under a lock limit, divide `max_bytes` by the number of domains.
    pub fn with_domain(mut self, domain: Domain) -> Result<Self, Error> {
        let first = self.several.is_empty().then(|| self.first.clone());
        heap::extend(&mut self.several, first.into_iter().chain([domain])).map_err(no_memory)?;
        Ok(self)
    }

    /// Lets the NIC reorder its accesses to memory, which is faster on some hosts. Then only a
    /// completion shows that data has arrived; polling a buffer's last byte does not.
    /// A device that cannot do so ignores it.
    pub fn with_relaxed_ordering(mut self) -> Result<Self, Error> {
        self.first.library().reg_mr_iova2.ok_or(Error::NoRelaxedOrdering)?;
        self.extra_flags |= sys::ACCESS_RELAXED_ORDERING;
        Ok(self)
    }

    /// Calls `notice` once for each cached registration with a remote right, when it has been
    /// retired and before it is deregistered: the moment to tell the peers who have its rkey.
    ///
    /// It runs on the cache's background thread or inside a call to a cache, never inside `free`
    /// or `munmap`. It may allocate, lock and post, within the rules of [`Registrar`].
    pub fn on_retire(
        mut self,
        notice: impl Fn(&Key, &Request) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        self.notice = Some(heap::boxed(notice).map_err(no_memory)?);
        Ok(self)
    }

    /// The domains, in the order in which they were given.
    pub fn domains(&self) -> &[Domain] {
        if self.several.is_empty() { slice::from_ref(&self.first) } else { &self.several }
    }

    /// In a child, `ibv_dereg_mr` succeeds and destroys the parent's registration.
    fn refuse_if_forked(&self) -> Result<(), RegistrarError> {
        if self.domains().iter().any(Domain::is_inherited) {
            let advice = "the protection domain is the parent's; open a new device and a new cache";
            return Err(RegistrarError::forked(advice));
        }
        Ok(())
    }

    /// Says which domain an error is about, if there are several.
    fn in_domain(&self, index: usize, call: &'static str, error: &io::Error) -> RegistrarError {
        let errno = error.raw_os_error().filter(|errno| *errno > 0).unwrap_or(libc::EIO);
        match self.domains().len() {
            1 => RegistrarError::new(errno, call),
            _ => RegistrarError::new(
                errno,
                heap::text(format_args!("{call} in the domain at index {index}")),
            ),
        }
    }
}

impl Registrar for Verbs {
    type Key = Key;

    fn register(&self, request: &Request) -> Result<Key, RegistrarError> {
        self.refuse_if_forked()?;
        let flags = flags(request.access()) | self.extra_flags;
        let export = (!request.location().kind.is_host()).then(|| request.export_dmabuf());
        let register = |index: usize| match &export {
            Some(export) => device_memory::register(&self.domains()[index], request, export, flags),
            None => Region::register(&self.domains()[index], request.range(), flags)
                .map_err(|error| self.in_domain(index, "ibv_reg_mr", &error)),
        };
        let room = Room::new(self.domains().len() - 1)
            .map_err(|_| RegistrarError::new(libc::ENOMEM, "no memory for the key"))?;
        let mut key = Key::new(register(0)?, room);
        for index in 1..self.domains().len() {
            match register(index) {
                Ok(region) => key.push(region),
                Err(error) => {
                    // Nothing has used the regions, so nothing can keep them from going.
                    let _ = self.deregister(key);
                    return Err(error);
                }
            }
        }
        Ok(key)
    }

    fn deregister(&self, key: Key) -> Result<(), RegistrarError> {
        self.refuse_if_forked()?;
        let mut result = Ok(());
        for (index, (region, domain)) in key.into_regions().zip(self.domains()).enumerate() {
            if let Err(error) = region.deregister(domain) {
                result = result.and(Err(self.in_domain(index, "ibv_dereg_mr", &error)));
            }
        }
        result
    }

    fn retired(&self, key: &Key, request: &Request) {
        if let Some(notice) = self.notice.as_ref().filter(|_| request.access().is_remote()) {
            notice(key, request);
        }
    }
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs").field("domains", &self.domains()).finish_non_exhaustive()
    }
}

/// Verbs refuses remote writes and atomics without local write, so they imply it.
fn flags(access: Access) -> c_uint {
    let rights = [
        (access.writes(), sys::ACCESS_LOCAL_WRITE),
        (access.contains(Access::REMOTE_WRITE), sys::ACCESS_REMOTE_WRITE),
        (access.contains(Access::REMOTE_READ), sys::ACCESS_REMOTE_READ),
        (access.contains(Access::REMOTE_ATOMIC), sys::ACCESS_REMOTE_ATOMIC),
    ];
    rights.into_iter().filter(|(wanted, _)| *wanted).map(|(_, flag)| flag).sum()
}
