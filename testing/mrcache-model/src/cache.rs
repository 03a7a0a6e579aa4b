//! As much of a cache as the models need around its index.

use crate::AddrRange;
use crate::base::barrier;
use crate::index::{Coverage, Entry, Hold, Index, Sampling, Writer};
use crate::readers::Readers;
use crate::record::Record;
use crate::terms::{Access, AccessSet};

pub(crate) const ACCESS: Access = Access::LOCAL_READ;

pub(crate) fn leak<T: Default>() -> &'static T {
    Box::leak(Box::default())
}

pub(crate) fn pages(first: usize, count: usize) -> AddrRange {
    AddrRange::saturating(first << 12, count << 12)
}

#[derive(Default)]
pub(crate) struct Cache {
    pub(crate) index: Index,
    pub(crate) readers: Readers,
}

impl Cache {
    pub(crate) fn pending(&'static self, range: AddrRange) -> &'static Entry {
        self.pending_with(range, 0)
    }

    pub(crate) fn pending_with(&'static self, range: AddrRange, tag: u64) -> &'static Entry {
        let (entry, served): (&Entry, _) = (leak(), AccessSet::served_by(ACCESS, false));
        let record = Box::leak(Box::new(Record::new(tag)));
        entry.ensure_record(self.index.seats(), || Ok::<_, ()>(record)).unwrap();
        let needs_check = !barrier::is_asymmetric();
        entry.begin(Coverage {
            range,
            served,
            tag,
            is_exact: false,
            sampling: Sampling::Off,
            needs_check,
        });
        entry
    }

    /// A live entry that nobody holds.
    pub(crate) fn add(&'static self, writer: &mut Writer, range: AddrRange) -> &'static Entry {
        self.add_with(writer, range, 0)
    }

    pub(crate) fn add_with(
        &'static self,
        writer: &mut Writer,
        range: AddrRange,
        tag: u64,
    ) -> &'static Entry {
        let entry = self.pending_with(range, tag);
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
