#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod area;
mod file;
mod obstacle;
mod pagemap;
mod part;
mod quota;
mod sys;
mod ways;

pub use obstacle::Obstacle;
#[doc(hidden)]
pub use part::{is_of_a_device, is_private_and_anonymous};

use area::{Area, Placed};
use monitor_core::{AddrRange, page_size};
use quota::Quota;

/// Another mapping of some pages, which nobody touches, and which therefore shows their loss.
///
/// Each registration needs its own, since a later one would vouch for pages that have replaced the
/// registered ones. Making or dropping it maps or unmaps memory, so neither may be done on the event
/// path. A forked child does not inherit it, and finds its copy of this value not intact.
#[derive(Debug)]
pub struct SecondMapping {
    area: Area,
    /// The address in the program's mapping that the start of the area stands for.
    original: usize,
    quota: Quota,
}

impl SecondMapping {
    /// Maps the pages of `range` again, and faults them in. The range may span several mappings.
    /// Its private anonymous parts always count as intact.
    pub fn new(range: AddrRange) -> Result<Self, Obstacle> {
        let pages = range.to_pages();
        let (mut count, mut alignment, mut last) = (0, page_size(), None);
        part::for_each(pages, |part| {
            (count, alignment) = (count + 1, alignment.max(part.alignment()));
            last = Some(*part);
            Ok(())
        })?;
        Self::make(pages, count, || match last {
            Some(only) if count == 1 => only.map_again(),
            _ => join(pages, alignment),
        })
    }

    /// As [`new`](Self::new), for a caller who knows that `range` lies in one shared mapping that is
    /// not a device's. That spares a look at the list of mappings, which is slow before Linux 6.11.
    #[doc(hidden)]
    pub fn of_shared(range: AddrRange) -> Result<Self, Obstacle> {
        let pages = range.to_pages();
        let duplicate = || {
            let area = Area::duplicate(pages).map_err(|_| Obstacle::Refused)?;
            Ok((area.filled(pages.start(), pages)?, pages.start()))
        };
        Self::make(pages, 1, duplicate).or_else(|_| Self::new(pages))
    }

    /// `map` makes the area, which takes that many of the process's `mappings`.
    fn make(
        pages: AddrRange,
        mappings: usize,
        map: impl FnOnce() -> Result<Placed, Obstacle>,
    ) -> Result<Self, Obstacle> {
        pagemap::open()?;
        let quota = Quota::take(mappings)?;
        // The faults are taken in the program's own mapping, so that its NUMA policy places new
        // pages, and so that a userfaultfd of its own gets to supply them.
        if !pagemap::is_present(pages) {
            area::fault_in(pages)?;
        }
        let (area, original) = map()?;
        let second = Self { area, original, quota };
        if second.is_intact(pages) { Ok(second) } else { Err(Obstacle::NoPages) }
    }

    /// Whether `range` has lost none of its pages since this was made. It must lie in the range for
    /// which this was made.
    ///
    /// The answer may be `false` without need, as when the kernel has reclaimed or split a page.
    pub fn is_intact(&self, range: AddrRange) -> bool {
        let here = self.area.counterpart(self.original, range.to_pages());
        self.quota.is_this_process() && here.is_some_and(pagemap::is_present)
    }
}

impl Drop for SecondMapping {
    fn drop(&mut self) {
        // In a forked child, something else may have been mapped at these addresses.
        if !self.quota.is_this_process() {
            self.area.abandon();
        }
    }
}

/// Puts the second mappings of several parts side by side, so that one question covers them all.
/// Each lies at the same offset from a multiple of `alignment` as its original, as huge pages must.
fn join(pages: AddrRange, alignment: usize) -> Result<Placed, Obstacle> {
    let mut room = Area::reserve(pages.len() + 3 * alignment).map_err(|_| Obstacle::Refused)?;
    let skew = room.range().start().wrapping_neg() % alignment + alignment;
    let room_original = (pages.start() / alignment * alignment).wrapping_sub(skew);
    let (room_start, mut joined) = (room.range().start(), None::<Placed>);
    part::for_each(pages, |part| {
        let (area, original) = part.map_again()?;
        let start = room_start.wrapping_add(original.wrapping_sub(room_original));
        // The mappings may have changed since `alignment` was found, and then this need not fit.
        let gap = room.take_until(start).ok_or(Obstacle::Refused)?;
        let place = room.take_until(start + area.range().len()).ok_or(Obstacle::Refused)?;
        let moved = area.move_to(place).map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL) => Obstacle::AcrossHugePages,
            _ => Obstacle::Refused,
        })?;
        match &mut joined {
            Some((joined, _)) => [gap, moved].into_iter().for_each(|next| joined.append(next)),
            None => joined = Some((moved, original)),
        }
        Ok(())
    })?;
    joined.ok_or(Obstacle::NoPages)
}
