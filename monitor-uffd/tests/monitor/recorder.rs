//! Starting the monitor, and keeping what it reports.

use monitor_core::{AddrRange, Cause, Event, Role, Subscription, subscribe, wait_for_delivery};
use monitor_uffd::MONITOR;
use std::sync::{Arc, Mutex};

/// Runs `body` in its own process, with the monitor started.
pub fn monitored(body: impl FnOnce()) {
    testkit::isolated(|| match MONITOR.start() {
        Ok(()) => body(),
        Err(refusal) => testkit::skip(&refusal.to_string()),
    });
}

/// The events on one range.
pub struct Recorder {
    events: Arc<Mutex<Vec<Event>>>,
    _subscription: Subscription,
}

impl Recorder {
    /// Watches `range` and subscribes to it.
    pub fn watching(range: AddrRange) -> Self {
        MONITOR.watch(range, Role::Sole).unwrap();
        let events = Arc::<Mutex<Vec<Event>>>::default();
        let sink = events.clone();
        let subscription = subscribe(range, move |event| sink.lock().unwrap().push(event));
        Self { events, _subscription: subscription.unwrap() }
    }

    /// The events of the calls that have returned since the last time.
    pub fn take(&self) -> Vec<Event> {
        assert!(MONITOR.settle(Role::Backup));
        wait_for_delivery().unwrap();
        std::mem::take(&mut self.events.lock().unwrap())
    }

    #[track_caller]
    pub fn expect(&self, range: AddrRange, cause: Cause) {
        let events = self.take();
        assert!(events.contains(&Event::new(range, cause)), "no {cause:?} {range} in {events:?}");
    }
}
