//! A cache as it exists in one process: opening it, cleaning it and closing it.

use super::background::Background;
use super::backoff::Backoff;
use super::jobs::Workers;
use super::mapping_count::MappingCount;
use super::process::{reclaim, take_store};
use super::store::{Store, Subscriber};
use crate::base::barrier;
use crate::config::{Config, WholeAllocations};
use crate::index::Index;
use crate::policy::{AnyRegistrar, Limits, Need, Reclaimer, Victims};
use crate::registrar::Capabilities;
use crate::terms::{Counters, Error};
use monitor_core::support::on_event_path;
use monitor_core::{AddrRange, DeviceMonitor, Subscription, subscribe_inline};
use mrcache_huge::HugePages;
use mrcache_process::{event_readers, heap, is_loader_busy, lock_limit, outwait_loader};
use mrcache_report::{Listing, Standing, Subject};
use mrcache_watch::{Watcher, device_monitors};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// `evict` looks at so many of the entries that do not report their release, each call at the next.
const POLLED_TO_EVICT: usize = 256;

/// Dropping it closes the cache, which a forked child must not do to the one that it inherited.
/// Hits read it, so it shares its cache lines with nothing.
#[repr(align(128))]
pub(crate) struct Instance {
    pub(super) store: &'static Store,
    pub(super) monitors: Watcher,
    pub(super) registrar: Arc<dyn AnyRegistrar>,
    pub(super) declared: Capabilities,
    pub(super) whole_allocations: WholeAllocations,
    /// For runs of mappings, and for allocations.
    pub(super) backoffs: [Backoff; 2],
    /// How many registrations have been timed exactly.
    pub(super) timed_registrations: AtomicU32,
    pub(super) mapping_count: MappingCount,
    pub(super) huge_pages: HugePages,
    pub(super) has_had_pools: AtomicBool,
    pub(super) workers: Workers,
    /// No more workers may start.
    pub(super) is_closing: AtomicBool,
    subscription: Option<Subscription>,
    background: Option<Background>,
    limits: Limits,
    listing: Option<Listing>,
}

impl Instance {
    /// `config` has its registrar's defaults. `is_inherited` says that a fork brought the cache here.
    pub(crate) fn open(
        registrar: Arc<dyn AnyRegistrar>,
        config: &Config,
        is_inherited: bool,
    ) -> Result<Box<Self>, Error> {
        let failed = |message: &'static str| move |cause: io::Error| Error::system(message, &cause);
        barrier::choose();
        let start = if is_inherited { Watcher::restart } else { Watcher::start };
        let monitors = start(config.monitors(), config.is_strict(), config.trusts_files())
            .map_err(Error::of_monitors)?;
        let (bytes, weight) = config.byte_limit();
        let room = heap::room().map_err(Error::no_memory)?;
        let store = take_store().map_err(failed("there is no memory for the cache"))?;
        let shared = config.shares_byte_limit().then(|| store.shared().charged_bytes());
        // The default is a quarter of the memory, or half of the lock limit. An eighth of either stays free.
        let whole = || bytes.saturating_mul(4).min(lock_limit().unwrap_or(usize::MAX));
        let ceiling = shared.map(|_| whole() / 8 * 7);
        let limits = Limits { entries: config.max_entries(), bytes, weight, shared, ceiling };
        store.open(registrar.clone(), config, limits);

        let instance = Self {
            store,
            monitors,
            registrar,
            declared: config.declared(),
            whole_allocations: config.whole_allocations(),
            backoffs: Default::default(),
            // A forked child adds no exit handler at its first, as it may have inherited their lock.
            timed_registrations: u32::from(is_inherited).into(),
            mapping_count: MappingCount::default(),
            huge_pages: HugePages::new(
                config.huge_pages(),
                config.declared().is_known_to_pin(),
                config.has_background(),
            ),
            has_had_pools: false.into(),
            workers: Workers::default(),
            is_closing: false.into(),
            subscription: None,
            background: None,
            limits,
            listing: None,
        };
        let mut instance = Box::write(room, instance);
        let subscription = subscribe_inline(AddrRange::ALL, Subscriber(store));
        instance.subscription = Some(subscription.map_err(failed("cannot subscribe to events"))?);
        if config.has_background() {
            let advice = "cannot start the background thread; `background=off` does without it";
            let start = || Background::start(store);
            match if is_inherited { start() } else { outwait_loader(start) } {
                Err(cause) if is_loader_busy(&cause) => mrcache_log::warn!(
                    "the dynamic loader is busy, so this forked child's cache has no background thread"
                ),
                started => instance.background = Some(started.map_err(failed(advice))?),
            }
        }
        #[expect(unsafe_code)]
        // SAFETY: the instance is boxed, and drops its listing first.
        let listing = unsafe { Listing::new(&*instance) };
        instance.listing = listing.map_err(Error::no_memory)?;
        mrcache_log::info!(options = %config, "a cache has opened");
        Ok(instance)
    }

    /// `false` in a forked child, for the instance that it has inherited.
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        self.store.is_ours()
    }

    pub(crate) fn index(&self) -> &'static Index {
        self.store.index()
    }

    pub(crate) fn monitors(&self) -> &Watcher {
        &self.monitors
    }

    pub(crate) fn counters(&self) -> Counters {
        self.store.counters()
    }

    /// Does what other caches have asked of one that has no background thread. Even a thread that
    /// only hits comes here once in each lap of its slots.
    #[cold]
    pub(super) fn meet_demand(&self) {
        let mut state = self.store.lock();
        state.pay_share(0);
        self.store.set_in_demand(state.demand.is_some());
        state.finish();
    }

    /// Safe inside an allocator or a signal handler.
    pub(crate) fn invalidate(&self, range: AddrRange) {
        on_event_path(|_| self.store.invalidate(range));
    }

    pub(crate) fn reclaim(&self) -> Result<(), Error> {
        if self.store.lock().needs_sweeps() {
            device_monitors().for_each(DeviceMonitor::sweep);
        }
        reclaim(self.store, false)
    }

    pub(crate) fn flush(&self) -> Result<(), Error> {
        on_event_path(|_| _ = self.index().invalidate(AddrRange::ALL));
        while !self.store.lock().collect_abandoned() {
            event_readers().wait();
        }
        reclaim(self.store, false)
    }

    /// Deregisters one entry that is retired or idle, and returns whether there was one.
    pub(crate) fn evict(&self) -> Result<bool, Error> {
        let mut state = self.store.lock();
        state.shed(Need { victims: Victims::Any, entries: 1, bytes: 0 }, POLLED_TO_EVICT);
        let progress = state.finish();
        let has_evicted = progress.deregistered > 0;
        progress.result().map(|()| has_evicted)
    }
}

impl Subject for Instance {
    fn standing(&self) -> Standing {
        let Limits { entries, bytes, weight, .. } = self.limits;
        Standing { counters: self.counters(), max_entries: entries, max_bytes: bytes / weight }
    }

    fn monitors(&self, visit: &mut dyn FnMut(&'static str)) {
        self.monitors.names().for_each(visit);
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.listing = None;
        self.store.lock().reclaimer = Reclaimer::Closed;
        if let Some(background) = self.background.take() {
            background.stop(self.store);
        }
        self.subscription = None;
        _ = self.flush(); // Failures are logged.
        self.store.remove_user();
    }
}
