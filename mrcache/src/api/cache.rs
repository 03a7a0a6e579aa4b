//! The cache as its user sees it.

use crate::base::list::address;
use crate::engine::backend::Lease;
use crate::engine::instance::Instance;
use crate::engine::process::add_exit_handler;
use crate::engine::reclaim::release;
use crate::engine::store::Store;
use crate::index::hold::Hold;
use crate::{Access, AcquireOptions, Config, Counters, Error, ErrorKind, Handle, Registrar};
use monitor_core::internal::{event_readers, heap, let_reader_finish};
use monitor_core::{AddrRange, page_size};
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// What a quick hit that failed still holds. It must be passed on.
#[doc(hidden)]
#[derive(Default)]
#[must_use]
#[repr(transparent)]
pub struct Attempt(Option<Hold>);

/// Keeps the registrations of one [`Registrar`], and retires them when their pages change.
///
/// All methods may be called from many threads at once, but not from a signal handler.
///
/// Dropping the cache closes it: every entry that no handle holds is deregistered before the
/// drop returns. The others are deregistered when their handles go, and the registrar last.
///
/// In a forked child the cache starts again, empty. What it inherited is never deregistered,
/// and the registrar is never dropped there, because both still serve the parent.
pub struct Cache<R: Registrar> {
    /// A box, which is replaced, and leaked, only in a forked child.
    instance: AtomicPtr<Instance>,
    /// The instance's store, one load nearer.
    store: AtomicPtr<Store>,
    /// The store has the lease until the cache is dropped.
    registrar: NonNull<R>,
    config: Config,
}

// SAFETY: the pointers stand for boxes and references of things that are `Send + Sync`.
unsafe impl<R: Registrar> Send for Cache<R> {}
// SAFETY: as above.
unsafe impl<R: Registrar> Sync for Cache<R> {}

impl<R: Registrar> Cache<R> {
    /// Starts the monitors that `config` chooses, and opens an empty cache.
    pub fn new(registrar: R, config: Config) -> Result<Self, Error> {
        add_exit_handler().map_err(Error::no_memory)?; // A forked child inherits it.
        let (lease, registrar) = Lease::owning(heap::boxed(registrar).map_err(Error::no_memory)?);
        let instance = Instance::open(lease, &config)?;
        let store = AtomicPtr::new(address(instance.store));
        Ok(Self { store, instance: AtomicPtr::new(Box::into_raw(instance)), registrar, config })
    }

    /// A handle on a registration that covers `buffer`, and perhaps more.
    ///
    /// The handle does not borrow the buffer. Keeping the memory alive for as long as a device
    /// uses it is up to the code that posts the transfer.
    #[inline]
    pub fn acquire<T>(&self, buffer: &[T], access: Access) -> Result<Handle<R>, Error> {
        self.acquire_addr(buffer.as_ptr() as usize, size_of_val(buffer), access)
    }

    /// As [`acquire`](Self::acquire), for `len` bytes of host or device memory at `addr`.
    #[inline]
    pub fn acquire_addr(
        &self,
        addr: usize,
        len: usize,
        access: Access,
    ) -> Result<Handle<R>, Error> {
        #[cold]
        #[inline(never)]
        fn rest<R: Registrar>(
            cache: &Cache<R>,
            addr: usize,
            len: usize,
            access: Access,
            attempt: Attempt,
        ) -> Result<Handle<R>, Error> {
            cache.go_on(addr, len, access, attempt)
        }
        self.quick_hit(addr, len, access).or_else(|attempt| rest(self, addr, len, access, attempt))
    }

    /// The first half of `acquire_addr`, which calls nothing. For the C library; not stable.
    #[doc(hidden)]
    #[inline(always)]
    pub fn quick_hit(&self, addr: usize, len: usize, access: Access) -> Result<Handle<R>, Attempt> {
        if len == 0 {
            std::hint::cold_path();
            return Err(Attempt(None));
        }
        // SAFETY: always a store, and those are never freed.
        let store = unsafe { &*self.store.load(Acquire) };
        let untagged = AddrRange::saturating(addr, 0).start();
        store.quick_hit(untagged, len, access).map(Handle::new).map_err(Attempt)
    }

    /// The second half.
    #[doc(hidden)]
    #[inline(always)]
    pub fn go_on(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        attempt: Attempt,
    ) -> Result<Handle<R>, Error> {
        if let Some(hold) = attempt.0 {
            release(hold);
        }
        self.acquire_with(addr, len, access, AcquireOptions::new())
    }

    /// As [`acquire_addr`](Self::acquire_addr), with options.
    #[inline(never)]
    pub fn acquire_with(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Handle<R>, Error> {
        let range = checked(addr, len)?;
        self.ours()?.acquire(range, access, options).map(Handle::new)
    }

    /// Retires this cache's entries that overlap `range`, for a change that no monitor can see.
    /// Safe inside an allocator or a signal handler.
    pub fn invalidate(&self, range: AddrRange) {
        let instance = self.inherited_or_ours();
        if instance.is_ours() {
            let _reading = event_readers().enter();
            instance.store.invalidate(range);
        }
    }

    /// Deregisters the retired entries that no handle holds, freed device memory included.
    /// With `background=off`, call it regularly. It goes on after a failure, and returns the first.
    pub fn reclaim(&self) -> Result<(), Error> {
        let instance = self.ours()?;
        if instance.store.lock().kept.on_devices > 0 {
            crate::watch::device_monitors().for_each(|device| device.sweep());
        }
        instance.store.reclaim_and_wait()
    }

    /// Retires every entry, and deregisters those that no handle holds before it returns.
    /// It goes on after a failure, and returns the first.
    ///
    /// Another thread's request on the same pages counts as a holder while it runs. Called from
    /// inside a registrar's `deregister`, this does not wait for those that other threads have
    /// begun, and neither do `reclaim` and closing: two registrars could wait for each other.
    pub fn flush(&self) -> Result<(), Error> {
        self.ours()?.store.flush()
    }

    /// What the cache has done so far.
    pub fn counters(&self) -> Counters {
        let_reader_finish();
        self.ours().map(|instance| instance.store.counters()).unwrap_or_default()
    }

    /// The names of the monitors that are in use now.
    pub fn monitors(&self) -> impl Iterator<Item = &'static str> {
        self.ours().into_iter().flat_map(|instance| instance.monitors.names())
    }

    /// The options that the cache was opened with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The registrar.
    pub fn registrar(&self) -> &R {
        // SAFETY: the cache is open.
        unsafe { self.registrar.as_ref() }
    }

    #[inline]
    fn inherited_or_ours(&self) -> &Instance {
        // SAFETY: always a box, which is freed only when the cache is dropped.
        unsafe { &*self.instance.load(Acquire) }
    }

    #[inline]
    fn ours(&self) -> Result<&Instance, Error> {
        let instance = self.inherited_or_ours();
        if instance.is_ours() { Ok(instance) } else { self.reopen(instance) }
    }

    #[cold]
    fn reopen(&self, inherited: &Instance) -> Result<&Instance, Error> {
        let fresh = heap::publish(Instance::open(Lease::inherited(self.registrar), &self.config)?);
        if self.instance.compare_exchange(address(inherited), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread was first, so our box was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
        let ours = self.inherited_or_ours();
        self.store.store(address(ours.store), Release);
        Ok(ours)
    }
}

impl<R: Registrar> Drop for Cache<R> {
    fn drop(&mut self) {
        if self.inherited_or_ours().is_ours() {
            // SAFETY: always a box, and nobody else can reach it now.
            drop(unsafe { Box::from_raw(*self.instance.get_mut()) });
        }
    }
}

impl<R: Registrar> fmt::Debug for Cache<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("config", &self.config).finish_non_exhaustive()
    }
}

/// The range of a request, which can also be rounded up to a page without wrapping.
#[inline]
fn checked(addr: usize, len: usize) -> Result<AddrRange, Error> {
    let range = AddrRange::new(addr, len)
        .filter(|range| range.end().checked_add(page_size() - 1).is_some());
    match range {
        _ if len == 0 => Err(Error::new(
            ErrorKind::ZeroLength,
            "the length is zero; an empty message needs no registration",
        )),
        None => Err(Error::new(
            ErrorKind::RangeWraps,
            heap::text(format_args!("{len} bytes at {addr:#x} wrap around the address space")),
        )),
        Some(range) if range.start() == 0 => {
            Err(Error::new(ErrorKind::NullAddress, "the address is null").on(range))
        }
        Some(range) => Ok(range),
    }
}
