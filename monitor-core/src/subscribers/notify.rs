//! The start of the event path. Everything here only records: it does not allocate, lock, wait,
//! log, panic or touch lazy thread-local storage.

use super::dispatch;
use super::index::List;
use super::roster::{self, Callback, INLINE, Inline, ORDINARY};
use crate::Event;
use crate::fork::event_readers;
use crate::host::jumps::{unless_jumped_out, without_signals};
use crate::lockfree::readers::Reading;
use std::ops::ControlFlow::{Break, Continue};

/// Publishes an event to every subscriber whose range it overlaps. Inline subscribers have run
/// when it returns.
///
/// Safe to call inside an allocator or a signal handler. It leaves `errno` alone. If a signal
/// handler leaves it with glibc's `longjmp`, subscribers hear [`Event::ANYTHING`].
#[inline]
pub fn notify(event: Event) {
    unless_jumped_out(make_up_for_jump, |frame| match event_readers().enter_as(frame) {
        Some(reading) => publish(event, &reading),
        None => notify_in_a_crowd(event),
    });
}

/// Runs `call`, which changes pages and then publishes its events. If a signal handler leaves it
/// with glibc's `longjmp`, between the two perhaps, subscribers hear [`Event::ANYTHING`].
///
/// Safe to call inside an allocator or a signal handler.
#[inline(always)]
pub fn changing_pages<T>(call: impl FnOnce() -> T) -> T {
    unless_jumped_out(make_up_for_jump, |_| call())
}

/// A reader without a seat could not be let out after a jump, so it takes no signal.
#[cold]
#[inline(never)]
fn notify_in_a_crowd(event: Event) {
    without_signals(|_| publish(event, &event_readers().enter()));
}

extern "C" fn make_up_for_jump(frame: usize) {
    event_readers().let_out(frame);
    dispatch::lose_events();
    notify_in_a_crowd(Event::ANYTHING);
}

#[inline(always)]
fn publish(event: Event, reading: &Reading<'_>) {
    for (range, subscriber) in roster::chained(reading) {
        if range.overlaps(event.range()) {
            subscriber.on_event(event);
        }
    }
    if let Some(inline) = INLINE.read(reading) {
        call_indexed(event, inline, reading);
    }
    // This comes last, so an ordinary subscriber finds what an inline one has recorded.
    if let Some(ordinary) = ORDINARY.read(reading) {
        queue_if_wanted(event, ordinary);
    }
}

#[inline(never)]
fn call_indexed(event: Event, inline: &List<Inline>, _: &Reading<'_>) {
    let _ = inline.overlapping(event.range(), |member| {
        // SAFETY: we are one of the event path's readers.
        unsafe { member.run_inline(|subscriber| subscriber.on_event(event)) };
        Continue(())
    });
}

#[inline(never)]
fn queue_if_wanted(event: Event, ordinary: &List<Callback>) {
    let search = ordinary.overlapping(event.range(), |member| match member.is_open() {
        true => Break(()),
        false => Continue(()),
    });
    if search.is_break() {
        dispatch::enqueue(event);
    }
}
