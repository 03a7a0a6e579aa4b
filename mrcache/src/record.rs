//! What the cache knows of an entry beyond the one cache line that a quick hit reads.
//!
//! An entry keeps its record through all of its lives. The record is plain data, and each part of
//! the cache has its own fields in it.

use crate::base::kept::KeptBuffers;
use crate::base::link::Link;
use crate::base::sync::{AtomicU32, AtomicU64, AtomicUsize};
use crate::registrar::{Identity, Request};
use crate::terms::{Access, AccessSet, Uncached};
use monitor_core::AddrRange;
use mrcache_watch::{Check, Watch};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Names the store that an entry belongs to, in this life and in any other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StoreId {
    /// The process that made the store.
    pub(crate) generation: u64,
    /// How many that process had made before.
    pub(crate) number: usize,
}

/// `E` is the entry. The fields from `seen` on are used only under the cache's lock.
pub(crate) struct Record<E: 'static> {
    pub(crate) store: StoreId,
    /// For the stack of retired entries, and for the free list.
    pub(crate) link: Link<E>,

    // The miss writes these before its entry goes live or is handed out. One who has neither a
    // hold nor the lock may read only the atomic ones.
    served: AtomicU32,
    identity: [AtomicU64; 4],
    /// It serves only requests that start at or before the first, and end at or after the second.
    span: [AtomicUsize; 2],
    /// It is a pool, which is neither checked, merged nor replaced.
    pub(crate) is_pool: AtomicBool,
    /// What the registrar was asked for.
    pub(crate) request: Cell<Request>,
    /// What a hit must ask the monitors.
    pub(crate) check: Cell<Check>,
    /// What it asks them with. It comes and goes with the key, and only a holder may read it.
    pub(crate) watch: Cell<Watch>,
    /// Why the cache will not keep the registration, if that was known from the start.
    pub(crate) uncached: Cell<Option<Uncached>>,
    /// Any holder may add to these, and the deregistration takes them.
    pub(crate) kept_buffers: KeptBuffers,

    pub(crate) seen: Seen,
    pub(crate) links: Links<E>,
    pub(crate) recency: Recency,
    pub(crate) charge: Charge,
    pub(crate) credit: Credit,
    pub(crate) calls: Calls,
}

#[expect(unsafe_code)]
// SAFETY: the comments on the fields say what keeps their writers apart from everyone else.
unsafe impl<E: Sync> Sync for Record<E> {}

impl<E> Record<E> {
    pub(crate) fn new(store: StoreId) -> Self {
        let (served, identity, check, watch, uncached) = Default::default();
        let (seen, recency, charge, credit, calls) = Default::default();
        let request = Cell::new(Request::new(AddrRange::default(), Access::LOCAL_READ));
        let links = Links { queue: None.into(), before: None.into(), after: None.into() };
        Self {
            store,
            link: Link::default(),
            served,
            identity,
            span: Default::default(),
            request,
            check,
            watch,
            uncached,
            is_pool: false.into(),
            kept_buffers: KeptBuffers::default(),
            seen,
            links,
            recency,
            charge,
            credit,
            calls,
        }
    }

    /// Begins a life in which the entry is registered for `request`, with these bytes and rights in place
    /// of its own.
    #[inline(always)]
    pub(crate) fn begin(
        &self,
        request: &Request,
        range: AddrRange,
        rights: Access,
        check: Check,
        served: AccessSet,
    ) {
        self.served.store(served.bits(), Relaxed);
        self.identity.iter().zip(request.identity()).for_each(|(word, it)| word.store(it, Relaxed));
        self.request.set(request.with_extent(range, rights));
        self.span.iter().zip([usize::MAX, 0]).for_each(|(word, it)| word.store(it, Relaxed));
        self.check.set(check);
        self.uncached.set(None);
    }

    #[inline]
    pub(crate) fn is_pool(&self) -> bool {
        self.is_pool.load(Relaxed)
    }

    /// Has it serve only the requests that contain `span`.
    pub(crate) fn serve_only_around(&self, span: AddrRange) {
        self.span[0].fetch_min(span.start(), Relaxed);
        self.span[1].fetch_max(span.end(), Relaxed);
    }

    /// Whether it serves a request for this part of its bytes.
    #[inline]
    pub(crate) fn serves_part(&self, part: AddrRange) -> bool {
        part.start() <= self.span[0].load(Relaxed) && part.end() >= self.span[1].load(Relaxed)
    }

    #[inline]
    pub(crate) fn serves_all_parts(&self) -> bool {
        self.span[1].load(Relaxed) == 0
    }

    /// Whether the registration suits a request for bytes that it contains.
    #[inline]
    pub(crate) fn serves(&self, access: Access, identity: &Identity) -> bool {
        self.served().has(access) && self.has_identity(identity)
    }

    /// The rights of the requests that it serves.
    #[inline]
    pub(crate) fn served(&self) -> AccessSet {
        AccessSet::from_bits(self.served.load(Relaxed))
    }

    #[inline]
    pub(crate) fn tag(&self) -> u64 {
        self.identity[0].load(Relaxed)
    }

    #[inline]
    pub(crate) fn has_identity(&self, identity: &Identity) -> bool {
        self.identity.iter().zip(identity).all(|(word, it)| word.load(Relaxed) == *it)
    }
}

/// What the scans of the slots know of the entry. Zeroes mean that no slot has ever held it.
#[derive(Default)]
pub(crate) struct Seen {
    /// The latest scan after which a slot may hold it: one that found it, or came before it was closed.
    pub(crate) unsure_in: Cell<u64>,
    /// The latest deep scan since which it has been found in a sleeping seat.
    pub(crate) asleep_since: Cell<u64>,
    /// A slot in which it was found.
    pub(crate) slot: Cell<Option<&'static AtomicUsize>>,
}

/// The queues that an entry can be in. It is in at most one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueName {
    Probation,
    Main,
    Demoted,
    InUse,
    Polled,
    Unsorted,
    ToNotify,
    Claimed,
    Running,
}

pub(crate) struct Links<E: 'static> {
    pub(crate) queue: Cell<Option<QueueName>>,
    pub(crate) before: Cell<Option<&'static E>>,
    pub(crate) after: Cell<Option<&'static E>>,
}

/// How far the entry has come in the order of eviction.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Tier {
    #[default]
    FirstLap,
    SecondLap,
    Main,
}

#[derive(Default)]
pub(crate) struct Recency {
    pub(crate) tier: Cell<Tier>,
    /// Stands for the request that made the entry.
    pub(crate) fingerprint: Cell<u64>,
    /// The last use that has been noticed lies between these two times.
    pub(crate) used_after: Cell<u64>,
    pub(crate) used_before: Cell<u64>,
    /// For an entry beyond the limit, the last use that has been noticed, in milliseconds.
    pub(crate) used_at: Cell<u64>,
}

/// How the entry counts against the limits.
#[derive(Default)]
pub(crate) struct Charge {
    /// What it counts for against the limit on bytes.
    pub(crate) cost: Cell<usize>,
    /// It is kept beyond the default limit on bytes, for as long as it is in use.
    pub(crate) is_beyond_limit: Cell<bool>,
    pub(crate) is_charged: Cell<bool>,
    pub(crate) is_on_device: Cell<bool>,
}

/// What merging knows of the entry.
#[derive(Default)]
pub(crate) struct Credit {
    /// The smallest range around the bytes that were asked for.
    pub(crate) asked: Cell<AddrRange>,
    /// Bytes that misses have earned here, and that no merge has spent yet.
    pub(crate) bytes: Cell<usize>,
    /// The latest walk that met the entry.
    pub(crate) walk: Cell<u64>,
    /// How many newer entries have taken its place. After one it stays only while it is held.
    pub(crate) replacements: Cell<u8>,
}

/// Which calls to the registrar the entry still needs, and who is making one.
#[derive(Default)]
pub(crate) struct Calls {
    pub(crate) needs_deregister: Cell<bool>,
    pub(crate) needs_retired: Cell<bool>,
    /// The thread that has made the latest call, or is making it.
    pub(crate) thread: Cell<usize>,
    /// The number of its latest task.
    pub(crate) task: Cell<u64>,
}
