//! The thread that unpins retired entries while the cache is not being called.

use crate::store::Store;
use monitor_core::DeviceMonitor;
use monitor_core::internal::{Bell, Thread};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// After a pass the thread rests, deaf to the store's bell, so that a stream of unmaps does not
/// pay for a wake-up each.
const REST: Duration = Duration::from_millis(10);
/// How often device monitors are swept while device memory is kept.
const SWEEP: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Stop {
    wanted: AtomicBool,
    bell: Bell,
}

pub(crate) struct Background {
    store: &'static Store,
    stop: Arc<Stop>,
    thread: Thread,
}

impl Background {
    pub(crate) fn start(
        store: &'static Store,
        devices: Vec<&'static dyn DeviceMonitor>,
    ) -> io::Result<Self> {
        let stop = Arc::new(Stop::default());
        let theirs = Arc::clone(&stop);
        let thread = Thread::spawn(c"mrcache-reclaim", move || run(store, &devices, &theirs))?;
        store.has_background.store(true, SeqCst);
        Ok(Self { store, stop, thread })
    }

    pub(crate) fn stop(self) {
        self.stop.wanted.store(true, SeqCst);
        self.stop.bell.ring();
        self.store.bell.ring();
        self.thread.join();
    }
}

fn run(store: &'static Store, devices: &[&dyn DeviceMonitor], stop: &Stop) {
    let stopped = || stop.wanted.load(SeqCst);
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
                devices.iter().for_each(|device| device.sweep());
            }
            let _ = store.reclaim(); // Failures are counted and logged.
        };
        if stopped() || !store.process.unless_exiting(work) {
            return;
        }
        stop.bell.sleep_unless(stopped, Some(REST));
        if stopped() {
            return; // A registrar may have closed the cache, and the store may be another's.
        }
    }
}
