//! Choosing the way in which a part is mapped again.

use crate::area::{Area, Placed};
use crate::part::{LARGEST_PAGE, Part};
use crate::{Obstacle, file};

impl Part {
    /// Makes its second mapping.
    pub(crate) fn map_again(&self) -> Result<Placed, Obstacle> {
        let plain = match (self.is_anonymous, self.is_shared) {
            (true, _) => Some(Area::zeroes(self.wanted.len())),
            (false, true) => Some(Area::duplicate(self.wanted)),
            (false, false) => None,
        };
        let from_file = || self.attach().map_or_else(|| file::map(self), Ok);
        let (area, original) = match plain.map(|it| it.map_err(|error| error.raw_os_error())) {
            Some(Ok(area)) => (area, self.wanted.start()),
            // The driver has forbidden it.
            Some(Err(Some(libc::EFAULT))) => return Err(Obstacle::Device),
            None | Some(Err(Some(libc::EINVAL))) => from_file()?,
            // A locked mapping cannot be duplicated beyond the lock limit, but its file can be mapped.
            Some(Err(_)) if !self.is_anonymous => from_file().map_err(|_| Obstacle::Refused)?,
            Some(Err(_)) => return Err(Obstacle::Refused),
        };
        Ok((area.filled(original, self.wanted)?, original))
    }

    /// Attaches a System V segment again, and keeps the [`aligned`](Self::aligned) part of it.
    fn attach(&self) -> Option<Placed> {
        self.name.path().to_bytes().starts_with(b"/SYSV").then_some(())?;
        let whole = Area::of_segment(self.inode.try_into().ok()?).ok();
        let mut whole = whole.filter(|area| self.is_listed_for(area))?;
        let kept = self.aligned(LARGEST_PAGE);
        let start = whole.range().start() + self.offset_of(kept.start()) as usize;
        drop(whole.take_until(start)?);
        Some((whole.take_until(start + kept.len())?, kept.start()))
    }
}
