//! How the report reaches the caches that are still open at exit.
#![expect(unsafe_code, reason = "the list points at caches that it does not own")]

use super::totals::{Standing, Totals};
use super::{record, started_record};
use mrcache_process::heap::{self, NoMemory};
use std::ptr::{self, NonNull};

/// A cache as the report sees it. Any thread may ask.
pub trait Subject: 'static {
    /// Its counts and limits at this moment.
    fn standing(&self) -> Standing;

    /// Visits the name of each monitor that is in use.
    fn monitors(&self, visit: &mut dyn FnMut(&'static str));
}

/// A cache in the record's list. It is alive for as long as the record's lock is held.
pub(super) struct Listed(NonNull<dyn Subject>);

// SAFETY: any thread may ask a subject.
unsafe impl Send for Listed {}

impl Listed {
    pub(super) fn add_to(self, totals: &mut Totals) {
        // SAFETY: its listing takes it out of the list, under the lock, before it goes.
        let subject = unsafe { self.0.as_ref() };
        subject.monitors(&mut |name| totals.add_monitor(name));
        totals.add(subject.standing());
    }
}

/// Keeps a cache listed. Dropping it adds the cache's last counts to the totals.
pub struct Listing {
    address: usize,
}

impl Listing {
    /// It is `None` if no report is wanted.
    ///
    /// # Safety
    /// `subject` stays where it is, and can be asked, until the listing has been dropped.
    pub unsafe fn new(subject: &dyn Subject) -> Result<Option<Self>, NoMemory> {
        let Some(mut record) = record()? else { return Ok(None) };
        heap::push(&mut record.open, Listed(subject.into()))?;
        Ok(Some(Self { address: ptr::from_ref(subject).addr() }))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let Some(mut record) = started_record() else { return };
        let is_ours = |listed: &Listed| listed.0.addr().get() == self.address;
        if let Some(at) = record.open.iter().rposition(is_ours) {
            record.open.swap_remove(at).add_to(&mut record.totals);
        }
    }
}
