//! The thread that unpins retired entries while the cache is not being called.

use super::process::may_wait;
use super::store::{Desk, Stage, Store};
use super::work::{Work, next_demanded};
use crate::books::Chore;
use monitor_core::DeviceMonitor;
use mrcache_process::Thread;
use mrcache_watch::device_monitors;
use std::io;
use std::time::Duration;

/// After a pass the thread rests, deaf to the store's bell, so that a stream of unmaps does not
/// pay for a wake-up each.
const REST: Duration = Duration::from_millis(10);
/// How often it makes a pass while something is kept that does not say when it ends: device
/// memory, or an entry that is watched until its release.
const ROUND: Duration = Duration::from_millis(50);

pub(super) struct Background(Thread);

impl Background {
    pub(super) fn start(store: &'static Store) -> io::Result<Self> {
        store.add_user();
        store.lock().stage = Stage::Background;
        let body = move || {
            store.set_background(true);
            run(store);
            store.set_background(false);
            store.remove_user();
        };
        Thread::spawn(c"mrcache-reclaim", body).map(Self).inspect_err(|_| store.remove_user())
    }

    /// Follows the closing of the store. From inside a callback it does not wait for the thread,
    /// which may be waiting for that callback.
    pub(super) fn stop(self, store: &'static Store) {
        store.raise_alarm();
        if store.is_background() || may_wait() { self.0.join() } else { self.0.detach() }
    }
}

fn run(store: &'static Store) {
    let is_stopped = |desk: &Desk| desk.stage != Stage::Background;
    let needs_rounds = |desk: &Desk| desk.needs_sweeps() || desk.watched() > 0;
    let is_urgent = |desk: &Desk| is_stopped(desk) || desk.demand.is_some();
    while !is_stopped(&store.lock()) && !store.commons().is_exiting() {
        let has_rounds = needs_rounds(&store.lock());
        let has_work = || {
            let desk = store.lock();
            is_urgent(&desk)
                || desk.has_backlog()
                || store.must_recover(&desk)
                || needs_rounds(&desk) != has_rounds
        };
        store.bell().sleep_unless(has_work, has_rounds.then_some(ROUND));
        let is_open = pass(store).is_some();
        let is_needed = || {
            let desk = store.lock();
            if is_open { is_urgent(&desk) } else { is_stopped(&desk) }
        };
        store.alarm().sleep_unless(is_needed, Some(REST));
    }
}

/// Does what there is to do now, and passes the gate anew for each call. `None` if that is shut.
fn pass(store: &'static Store) -> Option<()> {
    if store.lock().needs_sweeps() {
        store.commons().pass_gate(|| device_monitors().for_each(DeviceMonitor::sweep))?;
    }
    let mut desk = store.lock();
    store.recover(&mut desk);
    desk.collect(usize::MAX);
    desk.poll(usize::MAX);
    // What is retired from here on waits for the next pass, and so shares its barriers.
    let mut turns = 0..desk.backlog().len();
    drop(desk);
    let mut next = |desk: &mut Desk| -> Option<Chore> {
        if desk.stage != Stage::Background {
            return None;
        }
        next_demanded(desk)
            .or_else(|| turns.next().and_then(|_| desk.next_chore()))
            .or_else(|| desk.make_room(|books| books.surplus()))
    };
    let mut step = || {
        let mut work = Work::on(store);
        let has_run = next(work.desk()).map(|chore| work.run(chore)).is_some();
        work.end();
        has_run
    };
    while store.commons().pass_gate(&mut step)? {}
    Some(())
}
