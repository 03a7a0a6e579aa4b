//! The cache as its user sees it.

use super::handle::Handle;
use crate::base::link::NonEmptyLink;
use crate::config::Config;
use crate::engine::{AcquireOptions, Instance, join_host, release};
use crate::index::{Hold, Index};
use crate::registrar::{Failure, Registrar, Request};
use crate::terms::{Access, Counters, Error, ErrorKind};
use monitor_core::{AddrRange, page_size};
use mrcache_process::{Published, heap, let_reader_finish, with_stack_room};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

/// What a quick hit that failed still holds. It must be passed on.
#[doc(hidden)]
#[derive(Default)]
#[must_use]
#[repr(transparent)]
pub struct Attempt(Option<Hold>);

impl Attempt {
    #[inline]
    fn end(self) {
        if let Some(hold) = self.0 {
            release(hold);
        }
    }
}

const PLAIN: AcquireOptions = AcquireOptions::new();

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
    /// The instance's index, which is all that a quick hit needs.
    index: NonEmptyLink<Index>,
    /// It is replaced, and leaked, only in a forked child.
    instance: Published<Instance>,
    registrar: Arc<R>,
    config: Config,
    /// Invariant, as its handles are.
    handles: PhantomData<Handle<R>>,
}

impl<R: Registrar> Cache<R> {
    /// Starts the monitors that `config` chooses, and opens an empty cache.
    pub fn new(registrar: R, config: Config) -> Result<Self, Error> {
        let declared = Failure::catch(|| Ok(registrar.capabilities()))
            .map_err(|panic| panic.into_error(ErrorKind::RegistrarFailed, ""))?;
        let config = config.with_declared(declared)?;
        join_host()?;
        let registrar = heap::arc(registrar).map_err(Error::no_memory)?;
        let instance = with_stack_room(|| Instance::open(registrar.clone(), &config, false))?;
        Ok(Self {
            index: NonEmptyLink::new(instance.index()),
            instance: Published::new(instance),
            registrar,
            config,
            handles: PhantomData,
        })
    }

    /// A handle on a registration that covers `buffer`, and perhaps more.
    ///
    /// The slice only names the bytes, as a raw pointer would, and the handle does not borrow it. The
    /// code that posts a transfer must keep the memory alive, and let a device write only to what
    /// nobody else reads. [`acquire_owned`](Self::acquire_owned) has the compiler see to that.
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
        match self.quick_hit(addr, len, access, &PLAIN) {
            Ok(hit) => Ok(hit),
            Err(attempt) => self.go_on(addr, len, access, &PLAIN, attempt),
        }
    }

    /// As [`acquire_addr`](Self::acquire_addr), with options.
    #[inline(always)]
    pub fn acquire_with(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Handle<R>, Error> {
        // A closure would borrow the arguments, and so take them out of their registers.
        match self.quick_hit(addr, len, access, &options) {
            Ok(hit) => Ok(hit),
            Err(attempt) => self.go_on(addr, len, access, &options.copied(), attempt),
        }
    }

    /// As [`acquire_with`](Self::acquire_with) if that would be a hit. Otherwise it returns `None`,
    /// registers nothing, waits for no other thread's registration, and counts no miss.
    #[inline(always)]
    pub fn find(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Option<Handle<R>>, Error> {
        match self.quick_hit(addr, len, access, &options) {
            Ok(hit) => Ok(Some(hit)),
            Err(attempt) => self.go_on_finding(addr, len, access, &options.copied(), attempt),
        }
    }

    /// The first half of each request, which calls nothing. For the C library; not stable.
    #[doc(hidden)]
    #[inline(always)]
    pub fn quick_hit(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: &AcquireOptions,
    ) -> Result<Handle<R>, Attempt> {
        let (index, start) = (self.index.get(), AddrRange::saturating(addr, 0).start());
        // Each arm is compiled for its own case.
        let hit = match options.tag_alone() {
            Some(0) => index.hit_quickly(start, len, 0, access),
            Some(tag) => index.hit_quickly(start, len, tag, access),
            None => Err(None),
        };
        hit.map(Handle::new).map_err(Attempt)
    }

    /// The second half of `acquire_with`.
    #[doc(hidden)]
    #[cold]
    #[inline(never)]
    pub fn go_on(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: &AcquireOptions,
        attempt: Attempt,
    ) -> Result<Handle<R>, Error> {
        attempt.end();
        let mut request = Request::new(checked(addr, len)?, access);
        options.add_to(&mut request)?;
        self.ours()?.acquire(&mut request, options).map(Handle::new)
    }

    /// The second half of `find`.
    #[doc(hidden)]
    #[cold]
    #[inline(never)]
    pub fn go_on_finding(
        &self,
        addr: usize,
        len: usize,
        access: Access,
        options: &AcquireOptions,
        attempt: Attempt,
    ) -> Result<Option<Handle<R>>, Error> {
        attempt.end();
        let mut request = Request::new(checked(addr, len)?, access);
        options.add_to(&mut request)?;
        Ok(self.ours()?.find(&request, options).ok().map(Handle::new))
    }

    /// Retires this cache's entries that overlap `range`, for a change that no monitor can see.
    /// Safe inside an allocator or a signal handler.
    pub fn invalidate(&self, range: AddrRange) {
        self.instance.get().filter(|it| it.is_ours()).inspect(|it| it.invalidate(range));
    }

    /// Deregisters one entry that no handle holds, and returns whether there was one. A retired
    /// entry goes first, and otherwise the one that the cache would evict next.
    ///
    /// While more than 256 entries are held, one that has just been released may be overlooked.
    pub fn evict(&self) -> Result<bool, Error> {
        self.ours()?.evict()
    }

    /// Deregisters the retired entries that no handle holds, freed device memory included.
    /// With `background=off`, call it regularly. It goes on after a failure, and returns the first.
    pub fn reclaim(&self) -> Result<(), Error> {
        self.ours()?.reclaim()
    }

    /// Retires every entry, and deregisters those that no handle holds before it returns.
    /// It goes on after a failure, and returns the first.
    ///
    /// Another thread's request on the same pages counts as a holder while it runs. It waits for
    /// the deregistrations that other threads have begun, and fails with [`ErrorKind::StillHeld`]
    /// if one takes a minute. From inside `deregister`, `retired` or a subscriber it does not wait,
    /// and neither do `reclaim` and closing: the other thread could be waiting for this one.
    pub fn flush(&self) -> Result<(), Error> {
        self.ours()?.flush()
    }

    /// What the cache has done so far.
    pub fn counters(&self) -> Counters {
        let_reader_finish();
        self.ours().map(Instance::counters).unwrap_or_default()
    }

    /// The names of the monitors that are in use now.
    pub fn monitors(&self) -> impl Iterator<Item = &'static str> {
        self.ours().into_iter().flat_map(|instance| instance.monitors().names())
    }

    /// The options that the cache was opened with, and the defaults that its registrar has declared.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The registrar.
    pub fn registrar(&self) -> &R {
        &self.registrar
    }

    #[inline]
    pub(super) fn ours(&self) -> Result<&Instance, Error> {
        match self.instance.get() {
            Some(instance) if instance.is_ours() => Ok(instance),
            inherited => self.reopen(inherited),
        }
    }

    #[cold]
    fn reopen(&self, inherited: Option<&Instance>) -> Result<&Instance, Error> {
        let fresh = with_stack_room(|| Instance::open(self.registrar.clone(), &self.config, true))?;
        let ours = self.instance.succeed(inherited, fresh);
        self.index.set(ours.index());
        Ok(ours)
    }
}

impl<R: Registrar> Drop for Cache<R> {
    fn drop(&mut self) {
        match self.instance.get() {
            Some(instance) if instance.is_ours() => instance.stop_workers(),
            // An inherited instance is leaked, and its count of the registrar with it.
            Some(inherited) => self.instance.withdraw(inherited),
            None => {}
        }
    }
}

impl<R: Registrar> fmt::Debug for Cache<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("config", &self.config).finish_non_exhaustive()
    }
}

/// The range of a request, which can also be rounded up to a page without wrapping.
#[inline(always)]
pub(super) fn checked(addr: usize, len: usize) -> Result<AddrRange, Error> {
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
