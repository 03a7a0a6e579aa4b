#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod catalog;
mod check;
mod choice;
mod devices;
mod error;
mod hosts;
mod location;
mod memory;
mod uncached;
mod watcher;

pub use catalog::available_monitors;
pub use catalog::device_monitors;
pub use check::{Check, Verdict};
pub use choice::Choice;
pub use devices::Place;
pub use error::{Error, ErrorKind};
pub use location::Origin;
pub use location::{Location, classify};
pub use uncached::{Uncached, UncachedReason};
pub use watcher::{Watch, Watcher};

use devices::Devices;
use hosts::Hosts;
use memory::Memory;
use monitor_core::{AddrRange, Cause, Event, MemoryKind, Monitor, notify};
use mrcache_process::is_in_doubt;

const UNSETTLED: Uncached =
    UncachedReason::Raced.because("a monitor could not catch up with its events");

/// The monitors of one cache.
pub struct Monitors {
    hosts: Hosts,
    devices: Devices,
    /// It refuses the kinds of memory that can change unheard. A user who names the monitors takes
    /// their word instead, and then there is none.
    memory: Option<Memory>,
    are_off: bool,
}

impl Monitors {
    /// Starts the monitors that `choice` stands for.
    pub fn start(choice: &Choice, strict: bool, trusts_files: bool) -> Result<Self, Error> {
        let (hosts, devices) = (Hosts::start(choice, strict)?, Devices::start(choice)?);
        // Under `strict` the monitors themselves refuse every file, so none needs a check.
        let is_wary = choice.is_auto() || strict && !choice.is_none();
        let memory = is_wary.then(|| Memory::new(trusts_files || strict)).transpose()?;
        Ok(Self { hosts, devices, memory, are_off: choice.is_none() })
    }

    /// Whether the user has asked for no monitor, and so for nothing to be cached.
    pub fn are_off(&self) -> bool {
        self.are_off
    }

    /// The names of the monitors that are in use now.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.hosts.running().map(Monitor::name).chain(self.devices.names())
    }

    /// Finds out where the memory of a request is, and readies device memory for RDMA. A miss
    /// calls it once, whether or not its registration will be kept.
    #[inline]
    pub fn locate(&self, asked: AddrRange, stated: Option<MemoryKind>) -> Result<Place, Error> {
        self.devices.locate(asked, stated)
    }

    /// Has `pages`, which are at `place`, watched, and says what a hit on them must check.
    ///
    /// If [`Event::ANYTHING`] is published from the start of this call on, the answer is void.
    #[inline]
    pub fn watch(&self, place: &Place, pages: AddrRange) -> Result<Check, Uncached> {
        match (place.watched(), &self.memory) {
            (Some(on_device), _) => on_device,
            (None, Some(memory))
                if !self.hosts.known_mappings().is_some_and(|it| it.is_anonymous(pages)) =>
            {
                self.watch_unknown(memory, place, pages)
            }
            (None, _) => self.hosts.watch(pages),
        }
    }

    /// Watches host memory of which it is not known what kind of mapping it is in.
    #[inline(never)]
    fn watch_unknown(
        &self,
        memory: &Memory,
        place: &Place,
        pages: AddrRange,
    ) -> Result<Check, Uncached> {
        // What a GPU driver has pinned lasts until it is unmapped, whatever file the driver uses.
        let is_pinned = place.origin().location().kind == MemoryKind::PinnedHost;
        if is_pinned || self.hosts.running().next().is_none() {
            return self.hosts.watch(pages);
        }
        let found = memory.inspect(pages, self.hosts.known_mappings())?;
        // A mapping that came unheard may have older entries on it, which its watch would hide.
        if self.hosts.may_miss_mappings() && !self.hosts.still_watch(pages) {
            notify(Event::new(found.extent(), Cause::Discarded));
        }
        let check = self.hosts.watch(pages)?;
        Ok(if found.has_file() { Check::File } else { check })
    }

    /// Makes the check before a hit. The caller holds the registration, and wants the bytes `asked`
    /// of it. Whatever the verdict, events may have retired the entry by the time this returns.
    ///
    /// A [quick](Check::is_quick) check needs this call too, whenever something is holding hits.
    #[inline]
    pub fn confirm(&self, check: Check, origin: &Origin, asked: AddrRange) -> Verdict {
        if is_in_doubt() {
            resolve_doubts();
        }
        match check {
            Check::Nothing => Verdict::Fresh,
            Check::Device => devices::confirm(origin, asked),
            Check::Backup | Check::Sole => self.confirm_with_hosts(check, asked),
            Check::File => match self.confirm_with_hosts(
                if self.hosts.may_miss_mappings() { Check::Sole } else { Check::Backup },
                asked,
            ) {
                Verdict::Fresh if !self.memory.iter().all(|it| it.is_unchanged(asked)) => {
                    Verdict::Stale
                }
                verdict => verdict,
            },
        }
    }

    #[inline]
    fn confirm_with_hosts(&self, check: Check, asked: AddrRange) -> Verdict {
        if !self.hosts.settle(check) {
            Verdict::Unknown(UNSETTLED)
        } else if check == Check::Sole && self.memory.is_some() && !self.hosts.still_watch(asked) {
            Verdict::Stale
        } else {
            Verdict::Fresh
        }
    }
}

/// A doubt holds up the hits of every cache, so any cache has it resolved, whichever monitor's it is.
#[cold]
fn resolve_doubts() {
    available_monitors().for_each(Monitor::resolve_doubt);
}
