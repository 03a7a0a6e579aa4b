//! The registrar.

use crate::cause::Cause;
use crate::error::no_memory;
use crate::key::Room;
use crate::routes::{Refused, Route};
use crate::{Domain, Error, Key, Region, fork, parallel, rights, routes, sys};
use mrcache::monitor::Refusal;
use mrcache::{Capabilities, DmaBuf, Registrar, RegistrarError, Request};
use mrcache_process::heap;
use std::ffi::c_uint;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fmt, io, slice};

type Notice = dyn Fn(&Key, &Request) + Send + Sync;

/// How often a request is tried while the NIC refuses it and yet takes another page. Threads that
/// compete for its last registrations can make it look so once or twice.
const TRIES: usize = 8;

/// Registers memory with one protection domain, or with several at once.
///
/// A forked child shares its parent's domains, so there it refuses every request.
pub struct Verbs {
    first: Domain,
    /// All of the domains if there are several, so that a registrar for one allocates nothing.
    several: Vec<Domain>,
    extra_flags: c_uint,
    notice: Option<Box<Notice>>,
    /// Whether the last request for GPU memory was charged to the lock limit, in any domain.
    locks_device_memory: AtomicBool,
    uses_only_dmabufs: AtomicBool,
}

impl Verbs {
    /// A registrar for one domain.
    pub fn new(domain: Domain) -> Self {
        Self {
            first: domain,
            several: Vec::new(),
            extra_flags: 0,
            notice: None,
            locks_device_memory: false.into(),
            uses_only_dmabufs: true.into(),
        }
    }

    /// Adds a domain, usually on another NIC. A request is registered with all or with none.
    ///
    /// The kernel charges the pages to the lock limit once for each domain, and the default of
    /// `max_bytes` allows for that. From 8 MiB on, the domains are called in parallel, on threads
    /// that end with the call.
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
    /// or `munmap`. It may allocate, lock and post, within the rules of [`Registrar`]. The cache
    /// cannot know which locks it takes, so with a notice the default is `fork=keep`.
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

    /// Names the domain that an error is about, if there are several.
    fn which(&self, index: usize) -> impl fmt::Display {
        fmt::from_fn(move |f| match self.domains().len() {
            1 => Ok(()),
            _ => write!(f, " in the domain at index {index}"),
        })
    }

    /// Asks one domain once.
    fn attempt<'a>(
        &self,
        index: usize,
        request: &Request,
        export: Option<&'a Result<DmaBuf, Refusal>>,
    ) -> Result<(Region, Route), Refused<'a>> {
        let (domain, range) = (&self.domains()[index], request.range());
        let flags = rights::flags(request.access()) | self.extra_flags;
        let registered = routes::register(domain, range, export, flags)?;
        if export.is_none() {
            fork::keep_in_children(domain.library(), range);
        }
        Ok(registered)
    }

    /// Registers with one domain. The `errno` of an error is the one that tells the cache what to
    /// do, and the text has the NIC's own where that differs.
    fn register_in(
        &self,
        index: usize,
        request: &Request,
        export: Option<&Result<DmaBuf, Refusal>>,
    ) -> Result<(Region, Route), RegistrarError> {
        let mut retries = 1..TRIES;
        let (refused, cause) = loop {
            match self.attempt(index, request, export) {
                Ok(registered) => return Ok(registered),
                Err(refused) => match Cause::of(&refused, &self.domains()[index], request) {
                    Cause::Doubtful if retries.next().is_some() => {}
                    cause => break (refused, cause),
                },
            }
        };
        let (which, answer) = (self.which(index), refused.address_errno());
        let said = io::Error::from_raw_os_error(answer);
        let error = |errno, advice: fmt::Arguments<'_>| {
            let text = format_args!("{refused}{which}: {}; {advice}", heap::shown(&said));
            RegistrarError::new(errno, heap::text(text))
        };
        Err(match cause {
            Cause::Full if export.is_some() => {
                error(libc::ENOBUFS, format_args!("the NIC or the GPU has no room for it"))
            }
            Cause::Full => error(libc::ENOBUFS, format_args!("the NIC has no room for it")),
            Cause::Unmapped => error(libc::EFAULT, format_args!("the range has a hole")),
            Cause::Lacks(rights) => error(
                libc::EOPNOTSUPP,
                format_args!("this NIC does not grant {rights:?}, so ask without that"),
            ),
            Cause::Doubtful | Cause::Other => {
                RegistrarError::new(answer, heap::text(format_args!("{refused}{which}")))
            }
        })
    }
}

impl Registrar for Verbs {
    type Key = Key;

    fn register(&self, request: &Request) -> Result<Key, RegistrarError> {
        self.refuse_if_forked()?;
        let export = (!request.location().kind.is_host() || request.has_dmabuf())
            .then(|| request.export_dmabuf());
        let (domains, len) = (self.domains(), request.range().len());
        let room = Room::new(domains.len() - 1)
            .map_err(|_| RegistrarError::new(libc::ENOMEM, "no memory for the key"))?;
        let attempt = |index| self.attempt(index, request, export.as_ref()).ok();
        let (mut ahead, mut is_locked) =
            (parallel::register_ahead(domains.len(), len, attempt), false);
        let mut register = |index: usize| {
            let made = ahead.get_mut(index).and_then(OnceLock::take);
            let result = made.map_or_else(|| self.register_in(index, request, export.as_ref()), Ok);
            is_locked |= match &result {
                Ok((_, route)) => *route == Route::Address,
                Err(error) => matches!(error.errno(), Some(libc::ENOMEM | libc::EPERM)),
            };
            if export.is_some() && (is_locked || result.is_ok()) {
                self.locks_device_memory.store(is_locked, Relaxed);
            }
            if export.is_some() && matches!(result, Ok((_, Route::Address))) {
                self.uses_only_dmabufs.store(false, Relaxed);
            }
            result.map(|(region, _)| region)
        };
        let (key, error) = match register(0).map(|first| Key::new(first, room)) {
            Ok(mut key) => {
                match (1..domains.len()).try_for_each(|at| register(at).map(|it| key.push(it))) {
                    Ok(()) => return Ok(key),
                    Err(error) => (Some(key), error),
                }
            }
            Err(error) => (None, error),
        };
        let earlier = key.into_iter().flat_map(Key::into_regions).enumerate();
        let later = (0..).zip(ahead).filter_map(|(index, it)| Some((index, it.into_inner()?.0)));
        // Nothing has used the regions, so nothing can keep them from going.
        _ = parallel::deregister(domains, len, earlier.chain(later));
        Err(error)
    }

    fn deregister(&self, key: Key) -> Result<(), RegistrarError> {
        self.refuse_if_forked()?;
        let outcome =
            parallel::deregister(self.domains(), key.len(), key.into_regions().enumerate());
        outcome.map_err(|(index, error)| {
            let call = heap::text(format_args!("ibv_dereg_mr{}", self.which(index)));
            RegistrarError::new(error.raw_os_error().unwrap_or(0), call)
        })
    }

    /// Verbs take any address and length, so there is no alignment to declare.
    fn capabilities(&self) -> Capabilities {
        let (mut largest, mut most) = (0, 0);
        // Zero declares nothing, so it must not pass for the least.
        let least = |one: usize, other: usize| {
            if one == 0 || other == 0 { one | other } else { one.min(other) }
        };
        if self.refuse_if_forked().is_ok() {
            for (size, count) in self.domains().iter().filter_map(Domain::limits) {
                (largest, most) = (least(largest, size), least(most, count));
            }
        }
        let declared = Capabilities::new()
            .largest_registration(largest)
            .most_registrations(most)
            .lock_charges(self.domains().len())
            .nested_rights()
            .pins_pages();
        if self.notice.is_none() { declared.unpin_at_fork() } else { declared }
    }

    fn locks_device_memory(&self) -> bool {
        self.locks_device_memory.load(Relaxed)
    }

    fn uses_only_dmabufs(&self) -> bool {
        self.uses_only_dmabufs.load(Relaxed)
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
