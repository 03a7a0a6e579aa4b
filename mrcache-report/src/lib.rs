//! The report that `MRCACHE_REPORT` asks for: a few lines on the whole process, written at its exit.
//!
//! A cache is listed while it is open, and leaves its totals behind when it closes. Code that feeds
//! or replaces a peer adds a line of its own. Without the variable nothing is recorded. A forked
//! child starts with an empty record, and reports only if it uses a cache.
#![deny(unsafe_code)]

mod advice;
mod counters;
mod destination;
mod json;
mod listing;
mod peer;
mod sys;
mod text;
mod totals;

pub use advice::KEEP_FREED_TUNABLES;
pub use counters::Counters;
pub use listing::{Listing, Subject};
pub use peer::{PeerCounts, State, Status};
pub use totals::Standing;

use destination::Destination;
use listing::Listed;
use mrcache_process::heap::{self, NoMemory};
use mrcache_process::{PerProcess, at_exit, lock};
use mrcache_watch::{Uncached, UncachedReason};
use peer::Peer;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use totals::Totals;

struct Record {
    destination: Destination,
    open: Vec<Listed>,
    totals: Totals,
    peers: Vec<Peer>,
}

/// It is `None` in a process that wants no report.
static RECORD: PerProcess<Option<Mutex<Record>>> = PerProcess::new();

/// This process's record, which is started on first use.
fn record() -> Result<Option<MutexGuard<'static, Record>>, NoMemory> {
    /// A forked child inherits the exit handler.
    static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
    let record = RECORD.get_or(|| {
        let Some(destination) = Destination::from_env()? else { return Ok(None) };
        if !HAS_HANDLER.load(Relaxed) {
            at_exit(write)?;
            HAS_HANDLER.store(true, Relaxed);
        }
        let (open, totals, peers) = Default::default();
        Ok(Some(Mutex::new(Record { destination, open, totals, peers })))
    })?;
    Ok(record.as_ref().map(lock))
}

fn started_record() -> Option<MutexGuard<'static, Record>> {
    RECORD.peek()?.as_ref().map(lock)
}

/// Has a report written at exit if one is wanted, and says whether it is.
///
/// A process that has used no cache and no peer then says so, unless it has started others. In that
/// case it is taken for a wrapper, whose children have done the work.
pub fn start() -> bool {
    record().is_ok_and(|record| record.is_some())
}

/// Says what has become of a peer's cache, in place of what was said of it before. `cache` is empty
/// for the peer as a whole. `status` is asked at exit.
pub fn note_peer(
    name: impl Display,
    cache: impl Display,
    status: impl Fn() -> Status + Send + 'static,
) {
    // Without memory the report lacks the line.
    let _ = Peer::new(name, cache, status).and_then(|peer| {
        mrcache_log::info!("{}", peer.line());
        let Some(mut record) = record()? else { return Ok(()) };
        record.peers.retain(|known| !known.is_same(&peer));
        heap::push(&mut record.peers, peer)
    });
}

/// Counts a registration that anything in the process has made through libibverbs.
pub fn note_verbs_registration(took: Duration) {
    if let Ok(Some(mut record)) = record() {
        record.totals.add_verbs_registration(took);
    }
}

/// Names a setting that would let a peer cache more. It goes before any that the counts suggest.
pub fn note_advice(advice: &'static str) {
    if let Ok(Some(mut record)) = record() {
        record.totals.advise_for_peer(advice);
    }
}

/// Names a monitor that runs for a peer and not for a cache.
pub fn note_monitor(name: &'static str) {
    if let Ok(Some(mut record)) = record() {
        record.totals.add_monitor(name);
    }
}

/// Keeps the words in which a monitor has declined some memory. They name the remedy, if there is one.
pub fn note_uncached(why: Uncached) {
    if why.reason() == UncachedReason::Unwatchable
        && let Some(mut record) = started_record()
    {
        record.totals.note_unwatchable(why.detail());
    }
}

extern "C" fn write() {
    /// Threads that raced to start the record have each added this handler.
    static WRITER: AtomicU32 = AtomicU32::new(0);
    let Some(mut record) = started_record() else { return };
    if WRITER.swap(std::process::id(), Relaxed) == std::process::id() {
        return;
    }
    let Record { destination, open, totals, peers } = &mut *record;
    open.drain(..).for_each(|cache| cache.add_to(totals));
    if peers.is_empty() && totals.is_empty() && sys::has_had_children() {
        return;
    }
    let lines = peer::lines(peers);
    lines.iter().filter_map(|line| line.status.counts).for_each(|it| totals.add_peer(it));
    if destination.wants_json() {
        destination.write(json::report(totals, &lines));
    } else {
        destination.write(text::report(totals, &lines));
    }
}
