//! What a monitor reports.

use crate::AddrRange;

/// Why the pages of a range may have changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The range is unmapped, or moved away.
    Unmapped,
    /// The range is newly mapped, perhaps over something else.
    Mapped,
    /// The mapping stays, and its pages are dropped.
    Discarded,
    /// An allocator or a device driver has freed the range.
    Freed,
    /// Events may have been missed: anything in the range may have changed.
    Unknown,
}

impl Cause {
    /// The inverse of `cause as usize`.
    pub(crate) fn from_index(index: usize) -> Self {
        [Self::Unmapped, Self::Mapped, Self::Discarded, Self::Freed]
            .into_iter()
            .find(|cause| *cause as usize == index)
            .unwrap_or(Self::Unknown)
    }
}

/// A notice that the pages behind a range may have changed, or are about to.
///
/// One change may give several events, and a call that fails may give one too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    range: AddrRange,
    cause: Cause,
}

impl Event {
    /// Anything may have changed.
    pub const ANYTHING: Self = Self::new(AddrRange::ALL, Cause::Unknown);

    /// An event on `range`.
    #[inline]
    pub const fn new(range: AddrRange, cause: Cause) -> Self {
        Self { range, cause }
    }

    /// The addresses affected. They may reach beyond the subscribed range.
    #[inline]
    pub const fn range(self) -> AddrRange {
        self.range
    }

    /// What happened to them.
    #[inline]
    pub const fn cause(self) -> Cause {
        self.cause
    }
}
