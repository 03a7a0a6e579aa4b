//! Collects the events that the calling thread causes.

use monitor_core::{AddrRange, Event, InlineSubscriber, subscribe_inline};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

struct Recorder {
    thread: usize,
    count: AtomicUsize,
    events: [OnceLock<Event>; 256],
}

fn this_thread() -> usize {
    unsafe { libc::pthread_self() as usize }
}

// SAFETY: each cell is set by one thread only, so setting it never waits.
unsafe impl InlineSubscriber for Recorder {
    fn on_event(&self, event: Event) {
        if this_thread() == self.thread
            && let Some(cell) = self.events.get(self.count.fetch_add(1, SeqCst))
        {
            _ = cell.set(event);
        }
    }
}

pub fn events_of(action: impl FnOnce()) -> Vec<Event> {
    let events = [const { OnceLock::new() }; 256];
    let recorder = Arc::new(Recorder { thread: this_thread(), count: 0.into(), events });
    let _subscription = subscribe_inline(AddrRange::ALL, recorder.clone()).unwrap();
    let first = recorder.count.load(SeqCst);
    action();
    let last = recorder.count.load(SeqCst);
    recorder.events[first..last].iter().map(|cell| *cell.get().unwrap()).collect()
}

/// Asserts that a discard is heard exactly once.
#[track_caller]
pub fn assert_discard_is_heard() {
    let pages = testkit::Pages::new(1);
    let heard: Vec<_> = events_of(|| pages.discard(0, 1)).into_iter().map(Event::range).collect();
    assert_eq!(heard, [crate::range_of(&pages)]);
}
