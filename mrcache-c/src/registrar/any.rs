//! The one registrar type under every `mrcache_t`, which wraps any other.

use crate::boundary::args::Opaque;
use crate::boundary::sanitizer::{Hidden, Order, OrderByKey};
use mrcache::{Capabilities, Registrar, RegistrarError, Request};
use mrcache_process::heap::{self, NoMemory};
use std::any::Any;
use std::ffi::c_void;

/// A registration is made before anybody gets its key.
static MADE: OrderByKey = OrderByKey::new();
/// A key's handles are released, and its retirement is told, before it is deregistered.
static USED: OrderByKey = OrderByKey::new();
/// A call that retires or lets go of registrations begins before the registrar hears of that.
static ASKED: Order = Order::new();
/// The registrar's calls end before a call that waits for them returns.
static UNDONE: Order = Order::new();

/// Runs a call that retires or lets go of registrations, and may wait for their deregistration.
pub(crate) fn deregistering<T>(call: impl FnOnce() -> T) -> T {
    ASKED.announce();
    let result = call();
    UNDONE.observe();
    result
}

/// Comes before a request in the background, which the registrar hears of on another thread.
pub(crate) fn before_asking() {
    ASKED.announce();
}

/// Comes before the program's callbacks for such a request.
pub(crate) fn after_asking() {
    ASKED.observe();
}

/// Tells the registrar of a registration's end, perhaps on the background thread.
fn undoing<T>(call: impl FnOnce() -> T) -> T {
    let _hidden = Hidden::yes();
    ASKED.observe();
    let result = call();
    UNDONE.announce();
    result
}

/// For the registrar's last call, which comes after all others and after the closing.
pub(super) fn after_all_calls() {
    ASKED.observe();
    UNDONE.observe();
}

/// The key of every handle. It is two words long, so that the cache keeps it inside the entry.
#[repr(C)]
pub struct AnyKey {
    /// What `mrcache_key` returns. The header's inline version counts on its coming first.
    pointer: Opaque,
    /// A Rust registrar's own key. The outer box makes the pointer thin.
    inner: Option<Box<Box<dyn Any + Send + Sync>>>,
}

const _: () = assert!(size_of::<AnyKey>() == 2 * size_of::<usize>());

impl AnyKey {
    pub(crate) fn bare(pointer: *mut c_void) -> Self {
        Self { pointer: Opaque::new(pointer), inner: None }
    }

    /// What `mrcache_key` returns.
    #[inline]
    pub(crate) fn pointer(&self) -> *mut c_void {
        MADE.observe(self.pointer.get());
        self.pointer.get()
    }

    /// For a thread that is about to let go of the registration.
    #[inline]
    pub(crate) fn finish_using<'a>(key: impl FnOnce() -> &'a Self) {
        USED.announce(|| key().pointer.get());
    }

    /// The wrapped registrar's key, if it is a `K`.
    pub(crate) fn downcast<K: Any>(&self) -> Option<&K> {
        MADE.observe(self.pointer.get());
        self.inner.as_ref()?.downcast_ref()
    }
}

/// A registrar that can be told from others at run time.
trait Erased: Registrar<Key = AnyKey> + Any {}

impl<R: Registrar<Key = AnyKey>> Erased for R {}

/// A C registrar, or any Rust one.
pub struct AnyRegistrar(Box<dyn Erased>);

impl AnyRegistrar {
    pub(crate) fn new(registrar: impl Registrar<Key = AnyKey>) -> Result<Self, NoMemory> {
        Ok(Self(heap::boxed(registrar)?))
    }

    /// Wraps a Rust registrar. `pointer` says what `mrcache_key` returns for one of its keys.
    pub(crate) fn wrap<R: Registrar>(
        registrar: R,
        pointer: fn(&R::Key) -> *mut c_void,
    ) -> Result<Self, NoMemory> {
        Self::new(Wrapped { registrar, pointer })
    }

    /// The registrar that was given to `new` or `wrap`, if it is an `R`.
    pub(crate) fn downcast<R: Registrar>(&self) -> Option<&R> {
        let any: &dyn Any = &*self.0;
        any.downcast_ref().or_else(|| Some(&any.downcast_ref::<Wrapped<R>>()?.registrar))
    }
}

impl Registrar for AnyRegistrar {
    type Key = AnyKey;

    fn register(&self, request: &Request) -> Result<AnyKey, RegistrarError> {
        after_asking();
        self.0.register(request).inspect(|key| MADE.announce(|| key.pointer.get()))
    }

    fn deregister(&self, key: AnyKey) -> Result<(), RegistrarError> {
        USED.observe(key.pointer());
        undoing(|| self.0.deregister(key))
    }

    fn retired(&self, key: &AnyKey, request: &Request) {
        undoing(|| self.0.retired(key, request));
        AnyKey::finish_using(|| key);
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn locks_device_memory(&self) -> bool {
        self.0.locks_device_memory()
    }

    fn uses_only_dmabufs(&self) -> bool {
        self.0.uses_only_dmabufs()
    }
}

struct Wrapped<R: Registrar> {
    registrar: R,
    pointer: fn(&R::Key) -> *mut c_void,
}

impl<R: Registrar> Registrar for Wrapped<R> {
    type Key = AnyKey;

    fn register(&self, request: &Request) -> Result<AnyKey, RegistrarError> {
        let no_memory = |NoMemory| RegistrarError::new(libc::ENOMEM, "the heap is exhausted");
        let (room, outer) = (heap::room().map_err(no_memory)?, heap::room().map_err(no_memory)?);
        // Boxed first, so that the pointer may point into the key.
        let key = Box::write(room, self.registrar.register(request)?);
        let pointer = Opaque::new((self.pointer)(&key));
        Ok(AnyKey { pointer, inner: Some(Box::write(outer, key as Box<dyn Any + Send + Sync>)) })
    }

    fn deregister(&self, key: AnyKey) -> Result<(), RegistrarError> {
        let key = key.inner.and_then(|key| key.downcast().ok());
        self.registrar.deregister(*key.expect("`register` made the key"))
    }

    fn retired(&self, key: &AnyKey, request: &Request) {
        self.registrar.retired(key.downcast().expect("`register` made the key"), request);
    }

    fn capabilities(&self) -> Capabilities {
        self.registrar.capabilities()
    }

    fn locks_device_memory(&self) -> bool {
        self.registrar.locks_device_memory()
    }

    fn uses_only_dmabufs(&self) -> bool {
        self.registrar.uses_only_dmabufs()
    }
}
