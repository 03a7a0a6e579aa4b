//! A cache as it exists in one process, and the hits that need more than a look.

use crate::base::barrier;
use crate::engine::backend::{Backend, Lease};
use crate::engine::background::Background;
use crate::engine::ledger::Limits;
use crate::engine::process::{Process, guard_parent_of_forks};
use crate::engine::reclaim::release;
use crate::engine::seats::ExitHook;
use crate::engine::store::{Store, Subscriber};
use crate::index::entry::Entry;
use crate::index::hold::{Block, Hold};
use crate::limits::default_max_bytes;
use crate::report::{Listing, Standing, Subject};
use crate::watch::Monitors;
use crate::watch::{Check, Verdict};
use crate::{Access, AcquireOptions, Config, Error, Uncached, UncachedReason};
use monitor_core::internal::{arm_fork_detection, heap, keep_library_loaded};
use monitor_core::{AddrRange, Subscription, subscribe_inline};
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

const REQUESTED: Uncached =
    UncachedReason::Requested.because("the caller asked for an uncached registration");

/// Dropping it closes the cache, which a forked child must not do to the one that it inherited.
/// Hits read it, so it shares its cache lines with nothing.
#[repr(align(128))]
pub(crate) struct Instance {
    exit: ExitHook,
    pub(crate) store: &'static Store,
    pub(crate) monitors: Monitors,
    pub(crate) limits: Limits,
    /// The store has the lease until we close it.
    pub(crate) backend: NonNull<dyn Backend>,
    subscription: Option<Subscription>,
    background: Option<Background>,
    listing: Option<Listing>,
}

impl Instance {
    pub(crate) fn open(lease: Lease, config: &Config) -> Result<Box<Self>, Error> {
        let failed = |message: &'static str| move |cause: io::Error| Error::system(message, &cause);
        keep_library_loaded().map_err(Error::no_memory)?;
        arm_fork_detection()
            .and_then(|()| guard_parent_of_forks())
            .map_err(failed("cannot prepare for forks"))?;
        let exit = ExitHook::get().map_err(failed("cannot create a pthread key"))?;
        barrier::choose();
        let monitors =
            Monitors::start(config.monitors(), config.is_strict(), config.trusts_files())?;
        let limits = Limits {
            entries: config.max_entries(),
            bytes: config.max_bytes().unwrap_or_else(default_max_bytes),
            shared: config.max_bytes().is_none(),
        };
        let (room, backend) = (heap::room().map_err(Error::no_memory)?, lease.backend());
        let store = Process::get()
            .and_then(Process::take_store)
            .map_err(failed("there is no memory for the cache"))?;
        store.open(lease, limits);

        let mut instance = Box::write(
            room,
            Self {
                exit,
                store,
                monitors,
                limits,
                backend,
                subscription: None,
                background: None,
                listing: None,
            },
        );

        let subscription = subscribe_inline(AddrRange::ALL, Subscriber(store));
        instance.subscription = Some(subscription.map_err(failed("cannot subscribe to events"))?);
        if config.has_background() {
            let background = Background::start(store);
            let advice = "cannot start the background thread; `background=off` does without it";
            instance.background = Some(background.map_err(failed(advice))?);
        }
        // SAFETY: the instance is boxed, and drops its listing first.
        instance.listing = unsafe { Listing::new(&*instance) }.map_err(Error::no_memory)?;
        tracing::info!(options = %config, "a cache has opened");
        Ok(instance)
    }

    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        self.store.is_ours()
    }

    /// Any hit that the quick one does not cover, or a miss.
    #[inline]
    pub(crate) fn acquire(
        &self,
        range: AddrRange,
        access: Access,
        options: AcquireOptions,
    ) -> Result<Hold, Error> {
        let block = self.store.block(self.exit);
        let hit = if options.uncached {
            Err(Some(REQUESTED))
        } else {
            self.hit(range, access, options, block)
        };
        hit.or_else(|uncached| self.miss(range, access, options, block, uncached))
    }

    /// The error has a reason if the request must then be served uncached.
    #[inline]
    fn hit(
        &self,
        range: AddrRange,
        access: Access,
        options: AcquireOptions,
        block: Option<&'static Block>,
    ) -> Result<Hold, Option<Uncached>> {
        let (hold, state) = self.store.index.hold(block, range, access, release).ok_or(None)?;
        let entry = hold.entry();
        let is_as_stated = options.kind.is_none_or(|kind| {
            kind.is_host() || kind == entry.details.origin.get().location().kind
        });
        let confirmed = self.confirm(entry, state.check(), range);
        if confirmed != Ok(true) || !is_as_stated {
            release(hold);
            return Err(confirmed.err());
        }
        match block {
            Some(block) => block.count_hit(),
            None => drop(self.store.stray_hits.fetch_add(1, Relaxed)),
        }
        Ok(hold)
    }

    /// Whether a held entry is still live once its monitors have had their say.
    #[inline]
    fn confirm(
        &self,
        entry: &'static Entry,
        check: Check,
        asked: AddrRange,
    ) -> Result<bool, Uncached> {
        match self.monitors.confirm(check, &entry.details.origin.get(), asked) {
            Verdict::Unknown(why) => return Err(why),
            Verdict::Stale if entry.retire(AddrRange::ALL) => drop(self.store.hand_over(entry)),
            _ => {}
        }
        Ok(entry.state().is_live())
    }
}

impl Subject for Instance {
    fn standing(&self) -> Standing {
        let Limits { entries: max_entries, bytes: max_bytes, .. } = self.limits;
        Standing { counters: self.store.counters(), max_entries, max_bytes }
    }

    fn monitors(&self, visit: &mut dyn FnMut(&'static str)) {
        self.monitors.names().for_each(visit);
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.listing = None;
        if let Some(background) = self.background.take() {
            background.stop();
        }
        self.subscription = None;
        self.store.close();
    }
}
