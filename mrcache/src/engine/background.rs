//! The thread that unpins retired entries while the cache is not being called.

use super::process::may_wait;
use super::store::Store;
use super::tasks::next_demanded;
use crate::policy::Reclaimer;
use crate::policy::{CacheState, Task};
use monitor_core::DeviceMonitor;
use mrcache_process::Thread;
use mrcache_process::gate::{self, Pass};
use mrcache_watch::device_monitors;
use std::io;
use std::time::Duration;

/// After a pass the thread rests, deaf to the store's bell, so that a stream of unmaps does not
/// pay for a wake-up each.
const REST: Duration = Duration::from_millis(10);
/// How often it makes a pass while something is kept that does not say when it ends: device
/// memory, or an entry that is polled until its release.
const ROUND: Duration = Duration::from_millis(50);

pub(super) struct Background(Thread);

impl Background {
    pub(super) fn start(store: &'static Store) -> io::Result<Self> {
        let mut state = store.lock();
        (state.reclaimer, state.users) = (Reclaimer::Background, state.users + 1);
        drop(state);
        let body = move || {
            store.set_background(true);
            run(store);
            store.set_background(false);
            store.remove_user();
        };
        Thread::spawn(c"mrcache-reclaim", body).map(Self).inspect_err(|_| {
            store.lock().reclaimer = Reclaimer::Callers;
            store.remove_user();
        })
    }

    /// Follows the closing of the store. From inside a callback it does not wait for the thread,
    /// which may be waiting for that callback.
    pub(super) fn stop(self, store: &'static Store) {
        store.raise_alarm();
        if store.is_background() || may_wait() { self.0.join() } else { self.0.detach() }
    }
}

fn run(store: &'static Store) {
    let is_stopped = |state: &CacheState| state.reclaimer != Reclaimer::Background;
    let needs_rounds = |state: &CacheState| state.needs_sweeps() || state.needs_polling();
    let is_urgent =
        |state: &CacheState| is_stopped(state) || state.demand.is_some() || state.must_trim;
    while !is_stopped(&store.lock()) && !gate::is_exiting() {
        let has_rounds = needs_rounds(&store.lock());
        let has_work = || {
            let state = store.lock();
            is_urgent(&state)
                || state.has_backlog()
                || store.must_recover(&state)
                || needs_rounds(&state) != has_rounds
        };
        store.bell().sleep_unless(has_work, has_rounds.then_some(ROUND));
        let is_open = pass(store).is_some();
        let is_needed = || {
            let state = store.lock();
            if is_open { is_urgent(&state) } else { is_stopped(&state) }
        };
        store.alarm().sleep_unless(is_needed, Some(REST));
    }
}

/// Does what there is to do now, and passes the gate anew for each call. `None` if that is shut.
fn pass(store: &'static Store) -> Option<()> {
    if store.lock().needs_sweeps() {
        past_gate(|| device_monitors().for_each(DeviceMonitor::sweep))?;
    }
    let mut state = store.lock();
    store.recover(&mut state);
    state.collect(usize::MAX);
    state.poll(usize::MAX);
    // What is retired from here on waits for the next pass, and so shares its barriers.
    let mut turns = 0..state.backlog.len();
    drop(state);
    let mut next = |state: &mut CacheState| -> Option<Task> {
        if state.reclaimer != Reclaimer::Background {
            return None;
        }
        next_demanded(state)
            .or_else(|| turns.next().and_then(|_| state.next_task()))
            .or_else(|| state.next_task_for_room(CacheState::surplus))
            .or_else(|| next_trim(state))
    };
    let mut step = || {
        let mut state = store.lock();
        let has_run = next(&mut state).map(|task| state.run(task)).is_some();
        state.finish();
        has_run
    };
    while past_gate(&mut step)? {}
    Some(())
}

/// The next task towards the limits that a release has overstepped, other caches' shares included.
fn next_trim(state: &mut CacheState) -> Option<Task> {
    let task = state
        .must_trim
        .then(|| state.next_task_for_room(|state| state.budget.lack(0, 0)))
        .flatten();
    state.must_trim = task.is_some();
    task
}

fn past_gate<T>(call: impl FnOnce() -> T) -> Option<T> {
    Pass::if_open().map(|_pass| call())
}
