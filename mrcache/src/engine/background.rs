//! The thread that unpins retired entries while the cache is not being called.

use crate::engine::store::Store;
use crate::watch::device_monitors;
use monitor_core::DeviceMonitor;
use monitor_core::internal::Thread;
use std::io;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// After a pass the thread rests, deaf to the store's bell, so that a stream of unmaps does not
/// pay for a wake-up each.
const REST: Duration = Duration::from_millis(10);
/// How often device monitors are swept while device memory is kept.
const SWEEP: Duration = Duration::from_millis(50);

pub(crate) struct Background {
    store: &'static Store,
    thread: Thread,
}

impl Background {
    pub(crate) fn start(store: &'static Store) -> io::Result<Self> {
        let stops = store.stops.load(SeqCst);
        let thread = Thread::spawn(c"mrcache-reclaim", move || run(store, stops))?;
        store.has_background.store(true, SeqCst);
        Ok(Self { store, thread })
    }

    pub(crate) fn stop(self) {
        self.store.stops.fetch_add(1, SeqCst);
        self.store.stop_bell.ring();
        self.store.bell.ring();
        self.thread.join();
    }
}

fn run(store: &'static Store, stops: u64) {
    let stopped = || store.stops.load(SeqCst) != stops;
    let keeps_devices = || store.lock().kept.on_devices > 0;
    let has_retired = || {
        let ledger = store.lock();
        ledger.doomed.len() > 0 || store.index.has_queued()
    };
    loop {
        let sweeping = keeps_devices();
        let has_work = || stopped() || has_retired() || keeps_devices() != sweeping;
        store.bell.sleep_unless(has_work, sweeping.then_some(SWEEP));
        let work = || {
            if keeps_devices() {
                device_monitors().for_each(DeviceMonitor::sweep);
            }
            let _ = store.reclaim(); // Failures are counted and logged.
        };
        // A registrar may close the cache during the work, and the bells may then be another's.
        if stopped() || !store.process.unless_exiting(work) || stopped() {
            return;
        }
        store.stop_bell.sleep_unless(stopped, Some(REST));
    }
}
