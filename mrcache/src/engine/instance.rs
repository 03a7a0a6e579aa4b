//! A cache as it exists in one process: opening it, cleaning it and closing it.

use super::background::Background;
use super::hit::Finder;
use super::miss::miss;
use super::options::Query;
use super::process::{reclaim, take_store};
use super::registry::Registry;
use super::store::{Stage, Store, Subscriber};
use super::work::Work;
use crate::base::barrier;
use crate::books::{Aim, Backend, Limits, Need, Terms};
use crate::config::Config;
use crate::index::{Hold, Index};
use crate::terms::{Counters, Error};
use monitor_core::support::on_event_path;
use monitor_core::{AddrRange, DeviceMonitor, Subscription, subscribe_inline};
use mrcache_process::{event_readers, heap};
use mrcache_report::{Listing, Standing, Subject};
use mrcache_watch::{Monitors, device_monitors};
use std::io;
use std::sync::Arc;

/// Dropping it closes the cache, which a forked child must not do to the one that it inherited.
/// Hits read it, so it shares its cache lines with nothing.
#[repr(align(128))]
pub(crate) struct Instance {
    store: &'static Store,
    monitors: Monitors,
    registry: Registry,
    subscription: Option<Subscription>,
    background: Option<Background>,
    limits: Limits,
    listing: Option<Listing>,
}

impl Instance {
    /// `config` has its registrar's defaults. `is_inherited` says that a fork brought the cache here.
    pub(crate) fn open(
        backend: Arc<dyn Backend>,
        config: &Config,
        is_inherited: bool,
    ) -> Result<Box<Self>, Error> {
        let failed = |message: &'static str| move |cause: io::Error| Error::system(message, &cause);
        barrier::choose();
        let monitors =
            Monitors::start(config.monitors(), config.is_strict(), config.trusts_files())
                .map_err(Error::of_monitors)?;
        let (device, entries) = (config.declared(), config.max_entries());
        let (bytes, weight) = config.byte_limit();
        let room = heap::room().map_err(Error::no_memory)?;
        let store = take_store().map_err(failed("there is no memory for the cache"))?;
        let shared = config.shares_byte_limit().then(|| store.commons().shared_bytes());
        let limits = Limits { entries, bytes, weight, shared };
        let terms = Terms {
            backend: backend.clone(),
            limits,
            rights_nest: config.rights_nest(),
            largest: device.largest(),
        };
        store.open(terms, config.unpins_at_fork());

        let registry = Registry::new(backend, device, is_inherited);
        let mut instance = Box::write(
            room,
            Self {
                store,
                monitors,
                registry,
                subscription: None,
                background: None,
                limits,
                listing: None,
            },
        );
        let subscription = subscribe_inline(AddrRange::ALL, Subscriber(store));
        instance.subscription = Some(subscription.map_err(failed("cannot subscribe to events"))?);
        if config.has_background() {
            let advice = "cannot start the background thread; `background=off` does without it";
            instance.background = Some(Background::start(store).map_err(failed(advice))?);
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

    pub(crate) fn monitors(&self) -> &Monitors {
        &self.monitors
    }

    pub(crate) fn counters(&self) -> Counters {
        self.store.counters()
    }

    #[inline]
    fn finder(&self) -> Finder<'_> {
        Finder::new(self.store, &self.monitors)
    }

    /// Any hit that the quick one does not cover.
    #[inline]
    pub(crate) fn find(&self, query: &Query) -> Option<Hold> {
        self.finder().find(query).ok()
    }

    /// Such a hit, or a miss.
    #[inline]
    pub(crate) fn acquire(&self, query: &mut Query) -> Result<Hold, Error> {
        if self.store.is_in_demand() {
            self.meet_demand();
        }
        let finder = self.finder();
        finder.find(query).or_else(|uncached| miss(&self.registry, finder, query, uncached))
    }

    /// Even a thread that only hits comes here once in each lap of its slots.
    #[cold]
    fn meet_demand(&self) {
        let mut work = Work::on(self.store);
        work.pay_share();
        self.store.set_in_demand(work.desk().demand.is_some());
        work.end();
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
        let mut work = Work::on(self.store);
        work.shed(Need { aim: Aim::Any, entries: 1, bytes: 0 });
        let progress = work.end();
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
        self.store.lock().stage = Stage::Closed;
        if let Some(background) = self.background.take() {
            background.stop(self.store);
        }
        self.subscription = None;
        _ = self.flush(); // Failures are logged.
        self.store.remove_user();
    }
}
