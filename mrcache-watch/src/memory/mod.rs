//! What kind of mapping some host memory is in, and whether it can change without any call that
//! names its address.
//!
//! Private anonymous memory cannot. Shared memory and a mapped file can, from the file's side, so
//! they get a second mapping, which shows that. What a driver has mapped or reserved is refused.

mod kind;
mod loaded;

use crate::{Uncached, UncachedReason};
use kind::{Kind, OF_A_DEVICE, RESERVED};
use monitor_core::{AddrRange, KnownMappings};
use monitor_files::{Obstacle, SecondMapping};
use mrcache_process::{Mapping, for_each_mapping_of};
use std::sync::Mutex;

/// A monitor learns what the kernel says about the aligned stretch of this size around a miss.
const NEARBY: usize = 256 << 20;

const UNREADABLE: Uncached =
    UncachedReason::Unwatchable.because("the list of mappings in /proc cannot be read");
const HOLE: Uncached = UncachedReason::Unwatchable.because(
    "part of the range is not mapped in this process; it may be memory of a device that no \
     monitor claims",
);

/// Whether memory that was refused for this reason may belong to a device's driver.
pub(crate) fn may_be_a_devices(why: Uncached) -> bool {
    [OF_A_DEVICE, RESERVED, HOLE].contains(&why)
}

/// What is known about some memory that may be cached.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    extent: AddrRange,
    kind: Kind,
}

impl Found {
    /// The whole of the mappings that hold it.
    pub(crate) fn extent(self) -> AddrRange {
        self.extent
    }

    /// Takes in the next mapping.
    fn and(self, range: AddrRange, next: Kind) -> Self {
        let kind = match (self.kind, next) {
            _ if self.extent.is_empty() => next,
            (Kind::Plain, Kind::Plain) => Kind::Plain,
            (Kind::Shared | Kind::SeveralShared, Kind::Shared) => Kind::SeveralShared,
            _ => Kind::File,
        };
        Self { extent: self.extent.hull(range), kind }
    }
}

/// What the kernel has said about one mapping. It holds while the monitor's record has this version.
#[derive(Clone, Copy)]
struct Answer {
    range: AddrRange,
    version: u64,
    kind: Result<Kind, Uncached>,
}

pub(crate) struct Memory {
    trusts_files: bool,
    /// The latest answers about mappings that are not anonymous, which a monitor does not record.
    /// Nobody waits for the lock.
    recent: Mutex<[Option<Answer>; 8]>,
}

impl Memory {
    pub(crate) fn new(trusts_files: bool) -> Self {
        Self { trusts_files, recent: Mutex::default() }
    }

    /// Finds out whether `pages` may be cached. If it `may_recall` an earlier answer, it may take
    /// anonymous memory for the file whose place that has taken.
    pub(crate) fn inspect(
        &self,
        pages: AddrRange,
        known: Option<&dyn KnownMappings>,
        may_recall: bool,
    ) -> Result<Found, Uncached> {
        let known = known.map(|known| (known, known.version()));
        let recalled =
            known.filter(|_| may_recall).and_then(|(_, version)| self.recall(pages, version));
        recalled.unwrap_or_else(|| self.ask_kernel(pages, known))
    }

    /// Whether this memory gets a second mapping that shows every discard that matters. In a private
    /// mapping it does not, because the program's own copies of the pages are not in it.
    pub(crate) fn shows_discards(&self, found: Found) -> bool {
        matches!(found.kind, Kind::Shared | Kind::SeveralShared) && !self.trusts_files
    }

    /// Makes the second mapping of `pages`, if what was `found` about them calls for one.
    pub(crate) fn map_again(
        &self,
        found: Found,
        pages: AddrRange,
        known: Option<&dyn KnownMappings>,
    ) -> Result<Option<SecondMapping>, Uncached> {
        let version = || known.map_or(0, KnownMappings::version);
        let before = version();
        let made = match found.kind {
            Kind::Shared if !self.trusts_files => SecondMapping::of_shared(pages),
            Kind::SeveralShared | Kind::File if !self.trusts_files => SecondMapping::new(pages),
            _ => return Ok(None),
        };
        let why = match made {
            Ok(second) => {
                // If ours is the only new mapping, the answers still hold. That matters before Linux
                // 6.11, where asking takes as long as the list of mappings, which ours lengthen.
                if version() == before + 1 {
                    self.revise(before, |answer| answer.version += 1);
                }
                return Ok(Some(second));
            }
            Err(Obstacle::Device) => OF_A_DEVICE,
            Err(Obstacle::TooMany) => return Err(Uncached::TOO_MANY_MAPPINGS),
            Err(other) => UncachedReason::Unwatchable.because(other.reason()),
        };
        if matches!(made, Err(Obstacle::NoDescriptor | Obstacle::PrivateHugePages)) {
            let refuse = |it: &mut Answer| _ = it.range.contains(pages).then(|| it.kind = Err(why));
            self.revise(before, refuse);
        }
        Err(why)
    }

    fn recall(&self, pages: AddrRange, version: u64) -> Option<Result<Found, Uncached>> {
        let holds = |it: &Answer| it.version == version && it.range.contains(pages);
        let answer = self.recent.try_lock().ok()?.iter().flatten().copied().find(holds)?;
        Some(answer.kind.map(|kind| Found { extent: answer.range, kind }))
    }

    fn remember(&self, answer: Answer) {
        if let Ok(mut recent) = self.recent.try_lock() {
            recent.rotate_right(1);
            recent[0] = Some(answer);
        }
    }

    fn revise(&self, version: u64, change: impl FnMut(&mut Answer)) {
        if let Ok(mut recent) = self.recent.try_lock() {
            recent.iter_mut().flatten().filter(|it| it.version == version).for_each(change);
        }
    }

    fn ask_kernel(
        &self,
        pages: AddrRange,
        known: Option<(&dyn KnownMappings, u64)>,
    ) -> Result<Found, Uncached> {
        let start = pages.start() / NEARBY * NEARBY;
        let end = pages.end().checked_next_multiple_of(NEARBY).unwrap_or(usize::MAX);
        let nearby = known.map_or(pages, |_| AddrRange::saturating(start, end - start));

        // The end of the extent is the next address to account for.
        let mut outcome =
            Ok(Found { extent: AddrRange::saturating(pages.start(), 0), kind: Kind::Plain });
        let visit = |mapping: &Mapping<'_>| {
            let (range, is_wanted) = (mapping.range, mapping.range.overlaps(pages));
            let backing = kind::backing(mapping, is_wanted);
            if let (Some((known, version)), Some(part)) = (known, range.intersection(nearby)) {
                known.learn(part, backing, version);
            }
            let Some(found) = outcome.ok().filter(|_| is_wanted) else { return };
            if range.start() > found.extent.end() {
                outcome = Err(HOLE);
                return;
            }
            let kind = kind::of(mapping, backing);
            if let Some((_, version)) = known.filter(|_| kind != Ok(Kind::Plain)) {
                self.remember(Answer { range, version, kind });
            }
            outcome = kind.map(|kind| found.and(range, kind));
        };
        for_each_mapping_of(pages, nearby, visit).map_err(|_| UNREADABLE)?;
        outcome.and_then(|found| found.extent.contains(pages).then_some(found).ok_or(HOLE))
    }
}
