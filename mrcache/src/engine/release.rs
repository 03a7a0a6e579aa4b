//! What the release of a handle may leave to do.

use super::process::store_of;
use super::store::Store;
use crate::index::{AfterRelease, Canonical, Entry, Hold};
use crate::policy::Reclaimer;
use crate::terms::{Error, ErrorKind};

/// A release that must deregister does so at once, unless it is inside this many tasks. That
/// happens where each `deregister` drops a handle of another registration.
const DEEPEST: usize = 4;

/// Lets go of a hold, and does what that leaves to do.
#[inline]
pub(crate) fn release(hold: Hold) {
    #[inline(never)]
    fn release_rest(rest: Hold) {
        if let Some((entry, next)) = rest.release() {
            finish(entry, next);
        }
    }
    #[cold]
    #[inline(never)]
    fn finish(entry: &'static Entry, next: AfterRelease) {
        store_of(entry).and_then(|store| follow_up(store, entry, next, DEEPEST));
    }
    if let Some(rest) = hold.release_quickly() {
        release_rest(rest);
    }
}

/// Exchanges a hold for one whose word is the same for all the holds of its entry.
#[inline]
pub(crate) fn canonical(hold: Hold) -> Hold {
    #[cold]
    #[inline(never)]
    fn confirm(old: Hold) -> Hold {
        let entry = old.entry();
        store_of(entry).inspect(|store| store.lock().scanner.confirm_canonical(entry));
        release(old);
        Hold::counted(entry)
    }
    #[cold]
    #[inline(never)]
    fn count_in_entry(old: Hold, may_start: bool) -> Hold {
        if may_start && let Some(store) = store_of(old.entry()) {
            store.lock().scanner.start_own_counts();
        }
        let canonical = old.duplicate();
        release(old);
        canonical
    }
    match Canonical::of(hold) {
        Canonical::Done(canonical) => canonical,
        Canonical::Unsure(hold) => confirm(hold),
        Canonical::Refused { hold, may_start } => count_in_entry(hold, may_start),
    }
}

/// Lets go of a hold, and has its entry deregistered as soon as the other holds have gone. A pool
/// is left in service, because only its owner ends it.
pub(crate) fn retire_and_release(hold: Hold) {
    let entry = hold.entry();
    store_of(entry).filter(|_| !entry.record().is_pool()).inspect(|store| store.retire(entry));
    release(hold);
}

/// Lets go of a hold, and succeeds if that has deregistered it.
pub(crate) fn revoke(hold: Hold) -> Result<(), Error> {
    let (range, store) = (hold.entry().range(), store_of(hold.entry()));
    let outcome = match (hold.release(), store) {
        (Some((entry, next)), Some(store)) => follow_up(store, entry, next, usize::MAX),
        (Some((_, AfterRelease::Deregister)), None) => {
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

/// Returns how the entry's deregistration went, if this release was bound to make it.
fn follow_up(
    store: &'static Store,
    entry: &'static Entry,
    next: AfterRelease,
    deepest: usize,
) -> Option<Result<(), Error>> {
    let (mut state, len) = (store.lock(), entry.len());
    let Some(next) = state.scanner.finish_release(entry, next) else {
        state.finish();
        return None;
    };
    let is_retiring = next == AfterRelease::Enqueue || state.is_replaced(entry);
    // The releaser of a cached handle may be a thread that must not wait for the registrar.
    let is_left =
        state.reclaimer == Reclaimer::Background && entry.record().uncached.get().is_none();
    let must_deregister = match next {
        AfterRelease::Deregister => state.end_uncached(entry),
        AfterRelease::Report => state.take_back(entry),
        AfterRelease::Enqueue => {
            state.requeue(entry);
            false
        }
        AfterRelease::Gather | AfterRelease::Confirm => false,
    };
    let deregisters_now = must_deregister && !is_left && state.backlog.depth() < deepest;
    if deregisters_now {
        let task = state.begin_task(entry, true);
        state.run(task);
    } else if must_deregister {
        state.backlog.add_claimed(entry);
        state.has_deferred_tasks |= !is_left;
    } else if next == AfterRelease::Deregister {
    } else if is_left {
        state.must_trim |= state.budget.lack(0, 0).is_some();
        if state.must_trim {
            store.raise_alarm();
        }
    } else {
        if is_retiring {
            state.pay_share(len);
        }
        // The entry counts against the limits again, so its releaser pays for the room.
        state.make_room(len, |state| state.budget.lack(0, 0));
    }
    let progress = state.finish();
    deregisters_now.then(|| progress.result())
}
