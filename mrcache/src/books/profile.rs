//! What a registration is: the request that made it, and what a hit on it must check.
//!
//! The miss that makes an entry writes its profile before the entry goes live or is handed out.
//! Only [`Profile::serves`] may be asked by one who has neither a hold on the entry nor the lock.

use crate::registrar::{Identity, Request};
use crate::terms::{Access, AccessSet, Uncached};
use monitor_core::AddrRange;
use mrcache_watch::Check;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

pub(crate) struct Profile {
    served: AtomicU32,
    identity: [AtomicU64; 4],
    check: Cell<Check>,
    uncached: Cell<Option<Uncached>>,
    request: Cell<Request>,
}

impl Default for Profile {
    fn default() -> Self {
        let (served, identity, check, uncached) = Default::default();
        let request = Cell::new(Request::new(AddrRange::default(), Access::LOCAL_READ));
        Self { served, identity, check, uncached, request }
    }
}

impl Profile {
    /// The registrar is to be asked for `request`, with `range` and `access` in place of its own.
    #[inline(always)]
    pub(super) fn begin(
        &self,
        request: &Request,
        (range, access): (AddrRange, Access),
        check: Check,
        served: AccessSet,
    ) {
        self.served.store(served.bits(), Relaxed);
        self.identity.iter().zip(request.identity()).for_each(|(word, it)| word.store(it, Relaxed));
        self.check.set(check);
        self.uncached.set(None);
        self.request.set(request.with_range(range).with_access(access));
    }

    /// The request in its place. It does not change before the entry's next life.
    #[inline]
    pub(super) fn request_in_place(&self) -> *const Request {
        self.request.as_ptr()
    }

    pub(super) fn set_uncached(&self, why: Uncached) {
        self.uncached.set(Some(why));
    }

    /// Whether the registration suits a request for bytes that it contains.
    #[inline]
    pub(crate) fn serves(&self, access: Access, identity: &Identity) -> bool {
        AccessSet::from_bits(self.served.load(Relaxed)).has(access) && self.is(identity)
    }

    #[inline]
    pub(super) fn is(&self, identity: &Identity) -> bool {
        self.identity.iter().zip(identity).all(|(word, it)| word.load(Relaxed) == *it)
    }

    /// What the registrar was asked for.
    #[inline]
    pub(crate) fn request(&self) -> Request {
        self.request.get()
    }

    #[inline]
    pub(crate) fn check(&self) -> Check {
        self.check.get()
    }

    /// Why the cache will not keep the registration, if that was known from the start.
    pub(crate) fn uncached(&self) -> Option<Uncached> {
        self.uncached.get()
    }

    #[inline]
    pub(super) fn is_on_device(&self) -> bool {
        self.request().origin().device().is_some()
    }
}
