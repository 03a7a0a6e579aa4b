//! A shared library with its own copy of the hooks.

use monitor_core::{AddrRange, Event, InlineSubscriber, Role, subscribe_inline};
use monitor_memhooks::MONITOR;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

struct Counter(AddrRange, AtomicUsize);

// SAFETY: it only counts.
unsafe impl InlineSubscriber for Counter {
    fn on_event(&self, event: Event) {
        self.1.fetch_add((event.range() == self.0).into(), SeqCst);
    }
}

/// Starts the monitor, runs `change`, and returns the number of events on exactly these pages.
#[unsafe(no_mangle)]
pub extern "C" fn count_events(
    addr: usize,
    len: usize,
    change: extern "C" fn(usize, usize),
) -> usize {
    let range = AddrRange::saturating(addr, len);
    MONITOR.start().expect("the plugin's hooks start");
    MONITOR.watch(range, Role::Sole).expect("the plugin's hooks work");
    let counter = Arc::new(Counter(range, AtomicUsize::new(0)));
    let _subscription = subscribe_inline(range, counter.clone()).expect("the plugin subscribes");
    change(addr, len);
    counter.1.load(SeqCst)
}
