//! A range of addresses in the table's own unit.

use crate::base::sync::{BRANCH_BITS, GRANULE_BITS, LEAF_BITS, ROOT_BITS};
use monitor_core::AddrRange;

/// Addresses this far apart share their buckets.
const REACH: usize = 1 << (ROOT_BITS + BRANCH_BITS + LEAF_BITS + GRANULE_BITS);

/// A run of granules, both ends included.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) first: usize,
    pub(super) last: usize,
}

impl Span {
    /// All the granules of whichever leaf it is applied to.
    pub(super) const WHOLE: Self = Self { first: 0, last: usize::MAX };

    /// `range` is not empty. One that could meet a bucket of the root twice is in every bucket once.
    #[inline]
    pub(super) fn of(range: AddrRange) -> Self {
        let (start, end) = if range.len() <= REACH - (REACH >> ROOT_BITS) {
            (range.start(), range.end())
        } else {
            (0, REACH)
        };
        Self { first: start >> GRANULE_BITS, last: (end - 1) >> GRANULE_BITS }
    }
}
