//! The two calls: watch a range, and confirm it.

use crate::catalog::Occasion;
use crate::devices::{self, Devices};
use crate::hosts::Hosts;
use crate::memory::{self, Memory};
use crate::{Check, Choice, Error, Origin, Place, Uncached, UncachedReason, Verdict, Watch};
use monitor_core::{AddrRange, Cause, Event, MemoryKind, Monitor, notify};
use mrcache_process::{is_in_doubt, keep_library_loaded};

const UNSETTLED: Uncached =
    UncachedReason::Raced.because("a monitor could not catch up with its events");

/// The monitors that run for one cache or feed.
pub struct Watcher {
    hosts: Hosts,
    devices: Devices,
    /// It deals with the kinds of memory that can change unheard. A user who names the monitors
    /// takes their word instead, and then there is none.
    memory: Option<Memory>,
    is_off: bool,
}

impl Watcher {
    /// Starts the monitors that `choice` stands for. The other two arguments are the settings
    /// `strict` and `trust_files`. It may take the dynamic loader's lock.
    pub fn start(choice: &Choice, strict: bool, trusts_files: bool) -> Result<Self, Error> {
        keep_library_loaded().map_err(Error::no_memory)?;
        Self::start_on(Occasion::Opening, choice, strict, trusts_files)
    }

    /// As [`start`](Self::start), in the first request of a forked child whose parent has called that.
    pub fn restart(choice: &Choice, strict: bool, trusts_files: bool) -> Result<Self, Error> {
        Self::start_on(Occasion::Request, choice, strict, trusts_files)
    }

    fn start_on(
        occasion: Occasion,
        choice: &Choice,
        strict: bool,
        trusts_files: bool,
    ) -> Result<Self, Error> {
        let hosts = Hosts::start(choice, strict, occasion)?;
        let devices = Devices::start(choice, occasion)?;
        // Under `strict` the monitors themselves refuse every file, so none needs a check.
        let is_wary = choice.is_auto() || strict && !choice.is_none();
        let memory = is_wary.then(|| Memory::new(trusts_files || strict));
        Ok(Self { hosts, devices, memory, is_off: choice.is_none() })
    }

    /// Has a range of host memory watched, or says why a registration of it must not be kept.
    /// Call it before registering, with no lock held.
    ///
    /// If [`Event::ANYTHING`] is published from the start of this call on, the answer is void.
    pub fn watch(&self, range: AddrRange) -> Result<Watch, Uncached> {
        self.watch_at(&Place::default(), range.to_pages())
    }

    /// Makes the check before a use of the bytes `asked`, which lie in the range of `watch`.
    /// Whatever the verdict, events may have retired the registration by the time this returns.
    pub fn confirm(&self, watch: &Watch, asked: AddrRange) -> Verdict {
        self.confirm_at(watch, &Origin::default(), asked)
    }

    /// Finds out where the memory of a request is, and readies device memory for RDMA. A miss
    /// calls it once, whether or not its registration will be kept.
    #[inline]
    pub fn locate(&self, asked: AddrRange, stated: Option<MemoryKind>) -> Result<Place, Error> {
        self.devices.locate(asked, stated)
    }

    /// As [`watch`](Self::watch), for whole `pages` that are at `place`.
    #[inline]
    pub fn watch_at(&self, place: &Place, pages: AddrRange) -> Result<Watch, Uncached> {
        let is_known = || self.hosts.known_mappings().is_some_and(|it| it.is_anonymous(pages));
        match (place.watched(), &self.memory) {
            (Some(on_device), _) => on_device.map(Watch::new),
            (None, Some(memory)) if !is_known() => self.watch_unknown(memory, place, pages, true),
            (None, _) => self.hosts.watch(pages).map(Watch::new),
        }
    }

    /// Has the monitors report what they can of `pages`, for a registration that no hit will check.
    pub fn listen_at(&self, place: &Place, pages: AddrRange) {
        _ = match (place.watched(), &self.memory) {
            (None, Some(memory)) => self.watch_unknown(memory, place, pages, false),
            _ => self.watch_at(place, pages),
        };
    }

    /// Watches host memory of which it is not known what kind of mapping it is in.
    #[inline(never)]
    fn watch_unknown(
        &self,
        memory: &Memory,
        place: &Place,
        pages: AddrRange,
        checks_files: bool,
    ) -> Result<Watch, Uncached> {
        let by_events = || self.hosts.watch(pages).map(Watch::new);
        if !self.watches_host_memory() {
            return by_events();
        }
        // Pinned memory in a GPU driver's own file lasts until it is unmapped.
        let is_pinned = place.origin().location().kind == MemoryKind::PinnedHost;
        let is_the_drivers = |why| is_pinned && memory::may_be_a_devices(why);
        let known = self.hosts.known_mappings();
        // An earlier answer may take memory for shared that has since been replaced by private.
        let needs_exact_kind = self.hosts.miss_only_discards();
        let found = match memory.inspect(pages, known, !needs_exact_kind) {
            Err(why) if is_the_drivers(why) => return by_events(),
            found => found?,
        };
        // A mapping that came unheard may have older entries on it, which its watch would hide.
        if self.hosts.may_miss_mappings() && !self.hosts.still_watch(pages) {
            notify(Event::new(found.extent(), Cause::Discarded));
        }
        let watch = match needs_exact_kind && memory.shows_discards(found) {
            true => Watch::new(self.hosts.watch_mappings(pages)?),
            false => match by_events() {
                // The hooks have only now found their blind spot.
                Err(_) if !needs_exact_kind && self.hosts.miss_only_discards() => {
                    return self.watch_unknown(memory, place, pages, checks_files);
                }
                watch => watch?,
            },
        };
        if !checks_files {
            return Ok(watch);
        }
        match memory.map_again(found, pages, known) {
            Err(why) if is_the_drivers(why) => Ok(watch),
            second => Ok(Watch { second: second?, ..watch }),
        }
    }

    /// As [`confirm`](Self::confirm), for memory that comes from `origin`.
    ///
    /// A [quick](Check::is_quick) check needs this call too, whenever something is holding hits.
    #[inline]
    pub fn confirm_at(&self, watch: &Watch, origin: &Origin, asked: AddrRange) -> Verdict {
        if is_in_doubt() {
            resolve_doubts();
            // The entry is kept, because the monitor will most likely find that it has missed nothing.
            if let Some(why) = self.hosts.not_known_yet().filter(|_| watch.events != Check::Device)
            {
                return Verdict::Unknown(why);
            }
        }
        match watch.events {
            Check::Device => return devices::confirm(origin, asked),
            Check::Backup | Check::Sole if !self.hosts.settle(watch.events) => {
                return Verdict::Unknown(UNSETTLED);
            }
            Check::Sole if self.memory.is_some() && !self.hosts.still_watch(asked) => {
                return Verdict::Stale;
            }
            _ => {}
        }
        match &watch.second {
            Some(second) if !second.is_intact(asked) => Verdict::Stale,
            _ => Verdict::Fresh,
        }
    }

    /// Whether a discard may be about to drop pages that rounding has added to a request. The answer
    /// holds for an entry that events could find before this was asked, and that is pinned afterwards.
    #[inline]
    pub fn is_discarding_around(&self, asked: AddrRange, rounded: AddrRange) -> bool {
        let (asked, rounded) = (asked.to_pages(), rounded.to_pages());
        let is_discarding = |(start, end): (usize, usize)| {
            let added = AddrRange::saturating(start, end.saturating_sub(start));
            self.hosts.running().any(|monitor| monitor.is_discarding(added))
        };
        let sides = [(rounded.start(), asked.start()), (asked.end(), rounded.end())];
        asked != rounded && sides.into_iter().any(is_discarding)
    }

    /// Whether the user has asked for no monitor, and so for nothing to be cached.
    pub fn is_off(&self) -> bool {
        self.is_off
    }

    /// Whether any monitor of host memory is running.
    pub fn watches_host_memory(&self) -> bool {
        self.hosts.running().next().is_some()
    }

    /// The names of the monitors that are in use now.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.hosts.running().map(Monitor::name).chain(self.devices.names())
    }
}

/// A doubt holds up the hits of every cache, so any cache has it resolved, whichever monitor's it is.
#[cold]
fn resolve_doubts() {
    crate::available_monitors().for_each(Monitor::resolve_doubt);
}
