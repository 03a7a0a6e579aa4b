//! What kind of mapping some host memory is in, and whether it can change without any call that
//! names its address.
//!
//! Private anonymous memory cannot. A mapped file can, from the file's side, so it is cached only
//! where its time of change shows that. What a driver has mapped or reserved is never cached here.

mod files;
mod kind;
mod proof;
mod sys;

use crate::{Error, Uncached, UncachedReason};
use files::Files;
use kind::Kind;
use monitor_core::{AddrRange, Backing, KnownMappings};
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

/// What is known about some memory that may be cached.
#[derive(Clone, Copy)]
pub(super) struct Found {
    extent: AddrRange,
    has_file: bool,
}

impl Found {
    /// The whole of the mappings that hold it.
    pub(super) fn extent(self) -> AddrRange {
        self.extent
    }

    /// Whether a hit must ask [`Memory::is_unchanged`].
    pub(super) fn has_file(self) -> bool {
        self.has_file
    }
}

/// What the kernel has said about one mapping. It holds while the monitor's record has this version.
#[derive(Clone, Copy)]
struct Answer {
    range: AddrRange,
    version: u64,
    kind: Kind,
}

pub(super) struct Memory {
    /// There is none if the user vouches for every file.
    files: Option<Files>,
    /// The latest answers about mappings that are not anonymous, which a monitor does not record.
    /// Nobody waits for the lock.
    recent: Mutex<[Option<Answer>; 8]>,
}

impl Memory {
    pub(super) fn new(trusts_files: bool) -> Result<Self, Error> {
        Ok(Self { files: (!trusts_files).then(Files::new).transpose()?, recent: Mutex::default() })
    }

    /// Finds out whether `pages` may be cached, and starts to follow the files that they map.
    pub(super) fn inspect(
        &self,
        pages: AddrRange,
        known: Option<&dyn KnownMappings>,
    ) -> Result<Found, Uncached> {
        let known = known.map(|known| (known, known.version()));
        let recalled = known.and_then(|(_, version)| self.recall(pages, version));
        recalled.unwrap_or_else(|| self.ask_kernel(pages, known))
    }

    /// Whether the files under `asked` are followed. Entries on a file that has changed are retired.
    pub(super) fn is_unchanged(&self, asked: AddrRange) -> bool {
        self.files.as_ref().is_some_and(|files| files.confirm(asked))
    }

    fn recall(&self, pages: AddrRange, version: u64) -> Option<Result<Found, Uncached>> {
        let holds = |it: &Answer| it.version == version && it.range.contains(pages);
        let answer = self.recent.try_lock().ok()?.iter().flatten().copied().find(holds)?;
        let found = |has_file| Found { extent: answer.range, has_file };
        match answer.kind {
            Kind::Plain => Some(Ok(found(false))),
            Kind::Refused(why) => Some(Err(why)),
            Kind::File(file) => {
                Some(self.files.as_ref()?.renew(file, pages)?.map(|()| found(true)))
            }
        }
    }

    fn remember(&self, answer: Answer) {
        if let Ok(mut recent) = self.recent.try_lock() {
            recent.rotate_right(1);
            recent[0] = Some(answer);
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
        self.files.iter().for_each(Files::tidy);

        // The end of the extent is the next address to account for.
        let mut outcome =
            Ok(Found { extent: AddrRange::saturating(pages.start(), 0), has_file: false });
        let visit = |mapping: &Mapping<'_>| {
            let is_wanted = mapping.range.overlaps(pages);
            let backing = kind::backing(mapping, is_wanted);
            if let (Some((known, version)), Some(part)) =
                (known, mapping.range.intersection(nearby))
            {
                known.learn(part, backing, version);
            }
            let Some(found) = outcome.ok().filter(|_| is_wanted) else { return };
            outcome = if mapping.range.start() > found.extent.end() {
                Err(HOLE)
            } else {
                let version = known.map(|(_, version)| version);
                self.admit(mapping, backing, pages, version).map(|has_file| Found {
                    extent: found.extent.hull(mapping.range),
                    has_file: found.has_file || has_file,
                })
            };
        };
        for_each_mapping_of(pages, nearby, visit).map_err(|_| UNREADABLE)?;
        outcome.and_then(|found| found.extent.contains(pages).then_some(found).ok_or(HOLE))
    }

    /// Judges one of the mappings that hold `pages`. Returns whether its file is followed.
    fn admit(
        &self,
        mapping: &Mapping<'_>,
        backing: Backing,
        pages: AddrRange,
        version: Option<u64>,
    ) -> Result<bool, Uncached> {
        let remember = |kind| {
            version
                .into_iter()
                .for_each(|version| self.remember(Answer { range: mapping.range, version, kind }));
        };
        match (kind::of(mapping, backing), &self.files) {
            (Kind::Refused(why), _) if !proof::is_lasting(why) => Err(why),
            (Kind::Refused(why), _) => {
                remember(Kind::Refused(why));
                Err(why)
            }
            (Kind::Plain, _) => Ok(false),
            (Kind::File(_), None) => {
                let vouched = proof::vouch_for(mapping);
                remember(vouched.map_or_else(Kind::Refused, |()| Kind::Plain));
                vouched.map(|()| false)
            }
            (Kind::File(file), Some(files)) => {
                let followed = files.follow(mapping, file, pages);
                match followed {
                    Err(why) if proof::is_lasting(why) => remember(Kind::Refused(why)),
                    _ => remember(Kind::File(file)),
                }
                followed.map(|()| true)
            }
        }
    }
}
