//! The start of the event path. Everything here only records: it does not allocate, lock, wait,
//! log, panic or touch lazy thread-local storage.

use super::dispatch;
use super::list::{Callback, INLINE, Inline, ORDINARY, Set};
use crate::{AddrRange, Event};
use mrcache_process::{Reading, Turns, event_readers, is_over, unless_jumped_out, without_signals};
use std::ops::ControlFlow::{Break, Continue};

/// Publishes an event to every subscriber whose range it overlaps. Inline subscribers have run
/// when it returns.
///
/// Safe to call inside an allocator or a signal handler. It leaves `errno` alone. If a signal
/// handler jumps out of it, subscribers hear [`Event::ANYTHING`].
// Without optimisation, each inlined copy would add its own slots to a hook's frame.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn notify(event: Event) {
    on_event_path(
        #[inline(always)]
        |reading| publish(event, reading),
    );
}

/// Warns inline subscribers that the calling thread is about to drop the pages of `range` in place.
/// See [`InlineSubscriber::before_discard`](crate::InlineSubscriber::before_discard).
///
/// Safe to call inside an allocator or a signal handler.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn before_discard(range: AddrRange) {
    on_event_path(
        #[inline(always)]
        |reading| call_inline(range, reading, |it| it.before_discard(range)),
    );
}

/// Runs `record` as one of the [`event_readers`], in a way that a signal handler may jump out of.
#[inline(always)]
pub fn on_event_path(record: impl FnOnce(&Reading<'_>)) {
    unless_jumped_out(
        make_up_for_jump,
        #[inline(always)]
        |frame| match event_readers().enter_as(frame) {
            Some(reading) => record(&reading),
            None => without_a_name(record),
        },
    );
}

/// This is for when all the places for names are taken. After a jump nobody could tell whether such a reader had
/// entered, so it blocks signals meanwhile.
#[cold]
#[inline(never)]
fn without_a_name(record: impl FnOnce(&Reading<'_>)) {
    without_signals(|_| record(&event_readers().enter()));
}

extern "C" fn make_up_for_jump(frame: usize) {
    make_up();
    event_readers().let_out(frame);
}

/// An abandoned call may have changed pages, and have told some subscribers half of it.
fn make_up() {
    without_a_name(|reading| publish(Event::ANYTHING, reading));
}

/// Makes up for the jumps of which libc has not told us. It is not on the event path.
pub(super) fn rescue() {
    static RESCUERS: Turns = Turns::new();
    RESCUERS.take(|| event_readers().let_out_abandoned(is_over, make_up));
}

#[inline(always)]
fn publish(event: Event, reading: &Reading<'_>) {
    call_inline(event.range(), reading, |subscriber| subscriber.on_event(event));
    // This comes last, so an ordinary subscriber finds what an inline one has recorded.
    if let Some(ordinary) = ORDINARY.read(reading) {
        queue_if_wanted(event, ordinary);
    }
}

#[inline(always)]
fn call_inline(range: AddrRange, reading: &Reading<'_>, call: impl Fn(&Inline)) {
    let Some(inline) = INLINE.read(reading) else { return };
    let _ = inline.overlapping(range, |member| {
        // SAFETY: we are one of the event path's readers.
        unsafe { member.run_inline(&call) };
        Continue(())
    });
}

#[inline(never)]
fn queue_if_wanted(event: Event, ordinary: &Set<Callback>) {
    let search = ordinary.overlapping(event.range(), |member| match member.is_open() {
        true => Break(()),
        false => Continue(()),
    });
    if search.is_break() {
        dispatch::enqueue(event);
    }
}
