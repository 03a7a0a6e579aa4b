//! Starting, and noticing that UCX no longer owns the hooks.
//!
//! Adding a handler takes UCX's lock for writing. A forked child may have inherited that lock from
//! a thread that was unmapping, so the handlers are added once, and serve every later self-test.

use crate::entries::Entries;
use crate::selftest::Failure;
use crate::sys::{Turn, Ucm};
use crate::{changes, selftest};
use monitor_core::{
    AddrRange, BlindSpot, Event, Monitor, Refusal, Role, Unheard, Unwatchable, notify, page_size,
};
use mrcache_process::{Published, Turns, heap, keep_library_loaded};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const STOPPED: Unwatchable =
    Unwatchable::stopped("UCX's hooks are not in use, or another patcher has turned them off");
const BYPASSED: BlindSpot = BlindSpot::new(
    Unheard::Anything,
    "UCX's hooks hear neither libc's `syscall()`, the dynamic loader, nor a program's own calls",
);

pub(crate) struct Ucx;

/// What passed the self-test, or nothing while the monitor is not running.
static PROVEN: Published<Entries> = Published::empty();
/// The libucm that has our handlers.
static HEARD_BY: AtomicUsize = AtomicUsize::new(0);
/// libc's functions, once some libucm has our handlers. A request cannot look either of them up.
static FOUND: Published<Entries> = Published::empty();

impl Monitor for Ucx {
    fn name(&self) -> &'static str {
        "ucx"
    }

    fn rank(&self) -> Option<u32> {
        Some(200)
    }

    fn start(&self) -> Result<(), Refusal> {
        if is_proven() {
            return Ok(());
        }
        let found = Ucm::find().and_then(|ucm| {
            keep_library_loaded()?;
            Ok((Some(ucm), Entries::read()?))
        });
        prove(found)?.map_err(|failure| Refusal::new(heap::text(failure)))
    }

    fn start_in_request(&self) -> Result<(), Refusal> {
        if is_proven() {
            return Ok(());
        }
        let entries =
            FOUND.get().ok_or(Refusal::new("UCX was not in use when the cache opened"))?;
        prove(Ok((None, entries.read_again())))?.map_err(|_| Refusal::new(STOPPED.reason()))
    }

    fn watch(&self, _: AddrRange, _: Role) -> Result<(), Unwatchable> {
        PROVEN.get().ok_or(STOPPED)?;
        self.start_in_request().map_err(|_| STOPPED)
    }

    fn blind_spot(&self) -> Option<BlindSpot> {
        Some(BYPASSED)
    }

    /// UCX does not hook `mprotect`, so nothing announces a later patcher: each hit has to look.
    fn is_deferred(&self) -> bool {
        true
    }

    fn settle(&self, _: Role) -> bool {
        if PROVEN.get().is_some_and(|entries| !entries.are_unchanged()) {
            // The request becomes a miss, and its `watch` decides whether the monitor goes on.
            notify(Event::ANYTHING);
        }
        true
    }
}

fn is_proven() -> bool {
    PROVEN.get().is_some_and(Entries::are_unchanged)
}

/// Runs the self-test, which vouches only for the bytes that were there before it began.
#[cold]
fn prove(found: Result<(Option<Ucm>, Entries), Refusal>) -> Result<Result<(), Failure>, Refusal> {
    // Inside, nothing may ask the dynamic loader anything: a constructor, which runs under the
    // loader's lock, may be waiting for its turn.
    static TURNS: Turns = Turns::new();
    TURNS.take(|| {
        if is_proven() {
            return Ok(Ok(()));
        }
        let mut passed = None;
        let tested = found.and_then(|(ucm, entries)| {
            let entries = heap::boxed(entries)?;
            if let Some(ucm) = ucm {
                let again = heap::boxed(entries.read_again())?;
                listen_to(&ucm)?;
                FOUND.get_or_set(again);
            }
            Ok(selftest::run(&entries).map(|()| passed = Some(entries)))
        });
        if PROVEN.get().is_some() {
            notify(Event::ANYTHING);
        }
        PROVEN.replace(passed);
        tested
    })
}

fn listen_to(ucm: &Ucm) -> Result<(), Refusal> {
    if HEARD_BY.load(Relaxed) != ucm.id() {
        page_size(); // The handlers need it, and must not be the first to ask.
        // SAFETY: the handlers take no context, and this library stays loaded. After a failure
        // the first may be added twice, which only repeats events.
        unsafe {
            ucm.add(Turn::Before, changes::before)?;
            ucm.add(Turn::After, changes::after)?;
        }
        HEARD_BY.store(ucm.id(), Relaxed);
    }
    Ok(())
}
