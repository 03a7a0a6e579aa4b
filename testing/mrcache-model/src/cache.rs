//! As much of a cache as the models need around its index.

use crate::AddrRange;
use crate::base::barrier;
use crate::index::{Entry, Hold, Index, Offer, Sighting, Warmth, Writer};
use crate::readers::Readers;
use crate::terms::{Access, AccessSet};
use std::ptr;

pub(crate) const ACCESS: Access = Access::LOCAL_READ;

pub(crate) fn leak<T: Default>() -> &'static T {
    Box::leak(Box::default())
}

pub(crate) fn pages(first: usize, count: usize) -> AddrRange {
    AddrRange::saturating(first << 12, count << 12)
}

pub(crate) fn placeholder(range: AddrRange) -> &'static Entry {
    let (entry, plain): (&Entry, _) = (leak(), AccessSet::served_by(ACCESS, false));
    entry.attach(ptr::from_ref(leak::<Sighting>()).cast());
    entry.begin(Offer {
        range,
        plain,
        warmth: Warmth::Warm,
        needs_care: !barrier::is_asymmetric(),
    });
    entry
}

pub(crate) fn sighting(entry: &'static Entry) -> &'static Sighting {
    // SAFETY: `placeholder` has attached one.
    unsafe { &*entry.attachment().cast() }
}

#[derive(Default)]
pub(crate) struct Cache {
    pub(crate) index: Index,
    pub(crate) readers: Readers,
}

impl Cache {
    /// A live entry that nobody holds.
    pub(crate) fn add(&self, writer: &mut Writer, range: AddrRange) -> &'static Entry {
        let entry = placeholder(range);
        assert!(self.index.publish(writer, entry, [None; 2]).unwrap() && entry.life().go_live());
        assert!(Hold::counted(entry).release().is_none());
        entry
    }

    pub(crate) fn event(&self, range: AddrRange) {
        let _reading = self.readers.enter();
        if !self.index.is_clear(range) {
            self.index.invalidate(range);
        }
    }
}
