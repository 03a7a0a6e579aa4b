//! Subscribing, hearing and unsubscribing while the heap refuses.

use monitor_core::{
    AddrRange, Event, InlineSubscriber, notify, subscribe, subscribe_inline, wait_for_delivery,
};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use testkit::{FailingHeap, isolated, with_each_allocation_failing};

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

struct Count(AtomicUsize);

// SAFETY: it only changes an atomic.
unsafe impl InlineSubscriber for Count {
    fn on_event(&self, _: Event) {
        self.0.fetch_add(1, SeqCst);
    }
}

/// How many of two subscribers hear an event.
fn subscribe_and_hear() -> io::Result<usize> {
    static HEARD: Count = Count(AtomicUsize::new(0));
    let (heard, before) = (&HEARD, HEARD.0.load(SeqCst));
    let _inline = subscribe_inline(AddrRange::ALL, heard)?;
    let _ordinary = subscribe(AddrRange::ALL, move |event| heard.on_event(event))?;
    notify(Event::ANYTHING);
    wait_for_delivery()?;
    Ok(heard.0.load(SeqCst) - before)
}

#[test]
fn a_failed_allocation_is_an_error_that_leaves_no_subscriber_behind() {
    isolated(|| {
        let allocations = with_each_allocation_failing(subscribe_and_hear, |outcome| {
            let outcome = outcome.map_err(|error| error.raw_os_error());
            assert!(matches!(outcome, Ok(2) | Err(Some(libc::ENOMEM))), "{outcome:?}");
            assert_eq!(subscribe_and_hear().unwrap(), 2);
        });
        assert!(allocations >= 6, "{allocations}");
    });
}
