//! What the hooks cannot hear in this process. It only ever gets worse. A ring of io_uring is noted
//! on the event path, which only records.

use super::{known, unread};
use crate::arch::call::IS_HOOKED;
use monitor_core::{BlindSpot, Event, Unheard, notify};
use mrcache_process::Published;
use mrcache_process::heap::{self, NoMemory};
use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The kinds of blind spot. A level is a position in this list, counted from 1.
const RISING: [Unheard; 3] = [Unheard::DiscardsSoon, Unheard::Discards, Unheard::Anything];
const THROUGH_RINGS: &str =
    "the program uses io_uring, through which pages can be discarded without a system call";
const UNREAD: BlindSpot = BlindSpot::new(
    Unheard::NotKnownYet,
    "the program's code is still being searched for system calls of its own",
);
pub(crate) const NO_THREAD: &str = "the program's new code cannot be searched for system calls, because no thread can be started; raise `ulimit -u`";

/// The level that is known, and that for which the entries have been retired.
static FOUND: AtomicUsize = AtomicUsize::new(0);
static FLUSHED: AtomicUsize = AtomicUsize::new(0);
/// The first cause of each level.
static REASONS: [Published<String>; 3] = [const { Published::empty() }; _];
/// What to say if a ring is made, once some code is known to make them.
static RING_REASON: Published<String> = Published::empty();
/// Whether anything has been watched by the hooks alone.
static IS_RELIED_ON: AtomicBool = AtomicBool::new(false);
static LACKS_THREAD: AtomicBool = AtomicBool::new(false);

/// Notes whether unread code stays so for lack of a thread. Returns what was noted before.
pub(crate) fn set_lacks_thread(lacks: bool) -> bool {
    LACKS_THREAD.swap(lacks, SeqCst)
}

#[inline]
pub(crate) fn blind_spot() -> Option<BlindSpot> {
    // This order matters: what is found in some code is published before that counts as read.
    if !unread::is_empty() && FLUSHED.load(SeqCst) < RISING.len() {
        return Some(if LACKS_THREAD.load(SeqCst) {
            BlindSpot::new(Unheard::NotKnownYet, NO_THREAD)
        } else {
            UNREAD
        });
    }
    let index = FOUND.load(SeqCst).checked_sub(1)?;
    let reason = REASONS[index].get().or(RING_REASON.get());
    Some(BlindSpot::new(RISING[index], reason.map_or(THROUGH_RINGS, String::as_str)))
}

/// Notes a watch that no other monitor backs up. The caller asks for the blind spot afterwards, so
/// either it finds a new one, or the thread that publishes that one finds this note.
#[inline]
pub(crate) fn note_reliance() {
    if !IS_RELIED_ON.load(SeqCst) {
        IS_RELIED_ON.store(true, SeqCst);
    }
}

/// Whether a blind spot of this kind would be worse than the one that is known.
pub(crate) fn is_worse(unheard: Unheard) -> bool {
    FLUSHED.load(SeqCst) < level(unheard)
}

/// Publishes a blind spot, and retires the entries that it puts at risk. It is not for the event path.
pub(crate) fn publish(unheard: Unheard, reason: impl Display) -> Result<(), NoMemory> {
    if is_worse(unheard) {
        REASONS[level(unheard) - 1].get_or_set(heap::boxed(heap::string(reason)?)?);
        raise(unheard);
    }
    Ok(())
}

/// Notes the object that a ring will be blamed on, or that is about to make one. It is not for the
/// event path.
pub(crate) fn note_ring_maker(path: impl Display, is_sure: bool) -> Result<(), NoMemory> {
    let reason = format_args!("{path}{}", THROUGH_RINGS.trim_start_matches("the program"));
    if is_sure {
        publish(Unheard::DiscardsSoon, reason)?;
    }
    if RING_REASON.get().is_none() {
        RING_REASON.get_or_set(heap::boxed(heap::string(reason)?)?);
    }
    Ok(())
}

/// Publishes that the process has a ring which can give advice.
#[inline(never)]
pub(crate) fn on_ring() {
    raise(Unheard::Discards);
}

fn raise(unheard: Unheard) {
    if is_worse(unheard) {
        FOUND.fetch_max(level(unheard), SeqCst);
        match unheard {
            Unheard::Anything => flush(),
            Unheard::Discards if IS_RELIED_ON.load(SeqCst) => notify(Event::ANYTHING),
            _ => {}
        }
        FLUSHED.fetch_max(level(unheard), SeqCst);
    }
    if unheard == Unheard::Discards {
        // Further rings are no news, so their submissions can pass by.
        IS_HOOKED[libc::SYS_io_uring_enter as usize].store(false, SeqCst);
    }
}

/// Makes up for calls that may have gone unheard.
pub(crate) fn flush() {
    known::forget();
    notify(Event::ANYTHING);
}

fn level(unheard: Unheard) -> usize {
    RISING.iter().take_while(|it| **it != unheard).count() + 1
}
