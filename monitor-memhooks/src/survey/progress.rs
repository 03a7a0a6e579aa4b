//! Which code has been read already.

use crate::hook::news::News;
use crate::sys::maps::segments;
use monitor_core::AddrRange;
use mrcache_process::Mapping;
use mrcache_process::heap::{self, NoMemory};

/// Addresses whose code has been read. Code that is unloaded may stay listed, because the hooks
/// tell of whatever takes its place.
pub(super) struct Progress(Vec<AddrRange>);

impl Progress {
    pub(super) const fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn start_again(&mut self) {
        self.0.clear();
    }

    /// Makes the new code count as unread. Returns whether all of it is still there to be read.
    pub(super) fn take_in(&mut self, news: &News, mappings: &[Mapping<'_>]) -> bool {
        let Some(starts) = news.code() else {
            self.start_again();
            return false;
        };
        let mut found = 0;
        for segment in segments(mappings) {
            if starts.clone().any(|start| segment.range.contains(AddrRange::saturating(start, 1))) {
                self.0.retain(|read| !read.overlaps(segment.range));
            }
            found += usize::from(starts.clone().any(|start| start == segment.range.start()));
        }
        found == starts.count()
    }

    /// The end of `segment` that has not been read, which may be empty.
    pub(super) fn unread(&self, segment: AddrRange) -> AddrRange {
        let first = AddrRange::saturating(segment.start(), 1);
        let read = self.0.iter().filter(|read| read.contains(first)).map(|read| read.end()).max();
        let start = read.unwrap_or(segment.start()).min(segment.end());
        AddrRange::saturating(start, segment.end() - start)
    }

    /// Notes that `segment` has been read up to the address `end`.
    pub(super) fn advance(&mut self, segment: AddrRange, end: usize) -> Result<(), NoMemory> {
        heap::push(&mut self.0, AddrRange::saturating(segment.start(), end - segment.start()))
    }
}
