//! The record that is attached to each entry: all that a hit does not read.
#![expect(unsafe_code, reason = "an entry points to its record without knowing its type")]

use super::backlog::Errand;
use super::budget::Charge;
use super::merge::Credit;
use super::part::Part;
use super::profile::Profile;
use super::queue::Links;
use super::replacement::Standing;
use crate::base::pool::{Arena, Pool};
use crate::index::{Entry, Sighting};
use std::any::Any;
use std::{io, ptr};

/// Whatever owns the books. It lives for ever, so that it can be found after an entry's release.
pub(crate) type Home = &'static (dyn Any + Sync);

/// The profile has its own rules. The other parts are used only under the lock of the books.
struct Record {
    home: Home,
    profile: Profile,
    sighting: Sighting,
    links: Links,
    standing: Standing,
    charge: Charge,
    credit: Credit,
    errand: Errand,
}

#[inline]
fn record(entry: &Entry) -> &'static Record {
    // SAFETY: every entry comes from `Entries::take`, which attaches a record that lives for ever.
    unsafe { &*entry.attachment().cast() }
}

macro_rules! parts {
    ($($field:ident: $part:ty),*) => {$(
        impl Part for $part {
            #[inline]
            fn of(entry: &Entry) -> &'static Self {
                &record(entry).$field
            }
        }
    )*};
}

parts!(
    profile: Profile, sighting: Sighting, links: Links, standing: Standing, charge: Charge,
    credit: Credit, errand: Errand
);

/// The owner of the books that an entry belongs to, in this life and in any other.
pub(crate) fn home_of(entry: &Entry) -> &'static dyn Any {
    record(entry).home
}

/// The entries that are not in use.
#[derive(Default)]
pub(super) struct Entries {
    free: Pool<Entry>,
    records: Arena,
}

impl Entries {
    #[inline]
    pub(super) fn take(&mut self, home: Home) -> io::Result<&'static Entry> {
        let entry = self.free.take()?;
        if entry.attachment().is_null() {
            self.attach(entry, home).inspect_err(|_| self.free.give(entry))?;
        }
        Ok(entry)
    }

    #[cold]
    fn attach(&mut self, entry: &Entry, home: Home) -> io::Result<()> {
        let (profile, sighting, links, standing, charge, credit, errand) = Default::default();
        let record = Record { home, profile, sighting, links, standing, charge, credit, errand };
        entry.attach(ptr::from_ref(self.records.place(record)?).cast());
        Ok(())
    }

    #[inline]
    pub(super) fn give(&mut self, entry: &'static Entry) {
        self.free.give(entry);
    }
}
