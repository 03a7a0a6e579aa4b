//! What the surveys have found that the hooks cannot hear. It only ever gets worse.

use crate::hook::news;
use monitor_core::{BlindSpot, Unheard};
use mrcache_process::Published;
use mrcache_process::heap::{self, NoMemory};
use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};

const UNREAD: BlindSpot = BlindSpot::new(
    Unheard::NotKnownYet,
    "the program's code is still being searched for system calls of its own",
);

/// Each kind of blind spot is published once at most, so little is leaked.
static FOUND: Published<(Unheard, String)> = Published::empty();
/// Whether anything has been watched by the hooks alone.
static IS_RELIED_ON: AtomicBool = AtomicBool::new(false);

/// What the hooks cannot hear in this process, as far as it is known.
#[inline]
pub(crate) fn blind_spot() -> Option<BlindSpot> {
    // This order matters: a survey publishes what it has found before it counts as done.
    let is_surveyed = news::is_surveyed();
    match FOUND.get() {
        Some((unheard, reason)) if is_surveyed || *unheard == Unheard::Anything => {
            Some(BlindSpot::new(*unheard, reason))
        }
        _ => (!is_surveyed).then_some(UNREAD),
    }
}

/// Notes a watch that no other monitor backs up. The caller asks for the blind spot afterwards, so
/// either it finds a new one, or the survey that publishes that one finds this note.
#[inline]
pub(crate) fn note_reliance() {
    if !IS_RELIED_ON.load(SeqCst) {
        IS_RELIED_ON.store(true, SeqCst);
    }
}

/// Whether something that is cached may be watched by the hooks alone.
pub(super) fn is_relied_on() -> bool {
    fence(SeqCst);
    IS_RELIED_ON.load(SeqCst)
}

/// Whether a blind spot of this kind would be worse than the one that is known.
pub(super) fn is_worse(unheard: Unheard) -> bool {
    const RISING: [Unheard; 3] = [Unheard::DiscardsSoon, Unheard::Discards, Unheard::Anything];
    let rank = |unheard| RISING.iter().position(|it| *it == unheard);
    FOUND.get().is_none_or(|(known, _)| rank(*known) < rank(unheard))
}

/// Publishes a blind spot, unless one as bad is known. Callers take turns.
pub(super) fn publish(unheard: Unheard, reason: impl Display) -> Result<(), NoMemory> {
    if is_worse(unheard) {
        FOUND.replace(Some(heap::boxed((unheard, heap::string(reason)?))?));
    }
    Ok(())
}

/// The reason that was published last.
pub(super) fn reason() -> Option<&'static str> {
    FOUND.get().map(|(_, reason)| reason.as_str())
}
