//! The ranges that are offered to the registrar for one request.

use crate::registrar::{Capabilities, Request};
use monitor_core::{AddrRange, page_size};

/// A request rounded out as far as is useful, then less, and at last not at all. So rounding never
/// makes a request fail that the device would take as it was asked. `clip` cuts a rounded range to
/// what one registration may cover.
#[inline]
pub(super) fn shapes(
    request: &Request,
    in_pages: bool,
    device: &Capabilities,
    clip: impl Fn(AddrRange) -> AddrRange,
) -> impl Iterator<Item = AddrRange> {
    let page = if in_pages { page_size() } else { 1 };
    let (asked, mut previous) = (request.range(), None);
    [device.unit().max(page), device.unit().min(page), 1]
        .into_iter()
        .filter_map(move |unit| rounded(asked, unit))
        .map(move |range| clip(range).hull(asked))
        .filter(move |range| request.may_grow_to(*range))
        .filter(move |range| {
            range.len() <= device.largest() && previous.replace(*range) != Some(*range)
        })
}

/// `unit` is a power of two.
#[inline]
fn rounded(range: AddrRange, unit: usize) -> Option<AddrRange> {
    let (start, end) =
        (range.start() & !(unit - 1), range.end().checked_add(unit - 1)? & !(unit - 1));
    AddrRange::new(start, end - start)
}
