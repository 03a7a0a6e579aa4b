//! What the release of a handle may leave to do.

use super::store::Store;
use super::work::Work;
use crate::books::home_of;
use crate::index::{Duty, Entry, Hold};
use crate::terms::{Error, ErrorKind};

/// A release that must deregister does so at once, unless it is inside this many chores. That
/// happens where each `deregister` drops a handle of another registration.
const DEEPEST: usize = 4;

/// Lets go of a hold, and does what that leaves to do.
#[inline]
pub(crate) fn release(hold: Hold) {
    #[cold]
    #[inline(never)]
    fn finish(rest: Hold) {
        if let Some((entry, duty)) = rest.release()
            && let Some(store) = store_of(entry)
        {
            _ = discharge(store, entry, duty, DEEPEST);
        }
    }
    if let Some(rest) = hold.release_quickly() {
        finish(rest);
    }
}

/// Lets go of a hold, and succeeds if that has deregistered it.
pub(crate) fn revoke(hold: Hold) -> Result<(), Error> {
    let (range, store) = (hold.entry().range(), store_of(hold.entry()));
    let outcome = match (hold.release(), store) {
        (Some((entry, duty)), Some(store)) => discharge(store, entry, duty, usize::MAX),
        (Some((_, Duty::Deregister)), None) => {
            let message = "the registration belongs to the parent of this forked process";
            return Err(Error::new(ErrorKind::Forked, message));
        }
        _ => None,
    };
    outcome.unwrap_or_else(|| {
        let message = "only the last handle of an uncached registration can revoke it";
        Err(Error::new(ErrorKind::StillHeld, message).on(range))
    })
}

/// Whether the entry is the parent's, in a forked child.
pub(crate) fn is_inherited(entry: &Entry) -> bool {
    store_of(entry).is_none()
}

fn store_of(entry: &Entry) -> Option<&'static Store> {
    home_of(entry).downcast_ref::<Store>().filter(|store| store.is_ours())
}

/// Returns how the entry's deregistration went, if this release was bound to make it.
fn discharge(
    store: &'static Store,
    entry: &'static Entry,
    duty: Duty,
    deepest: usize,
) -> Option<Result<(), Error>> {
    let mut work = Work::on(store);
    let (desk, len) = (work.desk(), entry.range().len());
    let ending = match duty {
        Duty::Deregister => desk.end_uncached(entry),
        Duty::Report if desk.is_replaced(entry) => {
            desk.take_back(entry);
            work.pay_share();
            None
        }
        Duty::Report => desk.take_back(entry),
        Duty::Enqueue => {
            desk.requeue(entry);
            work.pay_share();
            None
        }
    };
    let desk = work.desk();
    let mut has_ended = false;
    match ending {
        Some(entry) if desk.backlog().depth() >= deepest => {
            desk.defer(entry);
            desk.is_owing = true;
        }
        Some(entry) => has_ended = desk.chore_on(entry).map(|chore| work.run(chore)).is_some(),
        // The entry counts against the limits again, so its releaser pays for the room.
        None if duty != Duty::Deregister => work.make_room(len, |books| books.budget().lack(0, 0)),
        None => {}
    }
    let progress = work.end();
    has_ended.then(|| progress.result())
}
