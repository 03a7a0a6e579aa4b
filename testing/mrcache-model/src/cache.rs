//! As much of a cache as the models need around its index.

use crate::AddrRange;
use crate::base::barrier;
use crate::index::{Coverage, Entry, Hold, Index, Sampling, Writer};
use crate::readers::Readers;
use crate::terms::{Access, AccessSet};

pub(crate) const ACCESS: Access = Access::LOCAL_READ;

pub(crate) fn leak<T: Default>() -> &'static T {
    Box::leak(Box::default())
}

pub(crate) fn pages(first: usize, count: usize) -> AddrRange {
    AddrRange::saturating(first << 12, count << 12)
}

pub(crate) fn pending(range: AddrRange) -> &'static Entry {
    let (entry, plain): (&Entry, _) = (leak(), AccessSet::served_by(ACCESS, false));
    entry.ensure_record(|| Ok::<_, ()>(leak())).unwrap();
    entry.begin(Coverage {
        range,
        plain,
        sampling: Sampling::Off,
        needs_check: !barrier::is_asymmetric(),
    });
    entry
}

#[derive(Default)]
pub(crate) struct Cache {
    pub(crate) index: Index,
    pub(crate) readers: Readers,
}

impl Cache {
    /// A live entry that nobody holds.
    pub(crate) fn add(&self, writer: &mut Writer, range: AddrRange) -> &'static Entry {
        let entry = pending(range);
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
