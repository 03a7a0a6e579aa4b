//! Keeping sweeps out of a driver that `exit` is tearing down.
//!
//! HIP destroys its tables in static destructors, and a background thread would go on reading
//! them. Exit handlers run last first, so one added once the driver runs comes before those.

use mrcache_process::{PerProcess, at_exit_in_request, nap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

#[derive(Default)]
struct Gate {
    closed: AtomicBool,
    inside: AtomicUsize,
}

static GATE: PerProcess<Gate> = PerProcess::new();

/// Closes the gate at exit, before the destructors of every driver that runs by now.
/// It returns `false` if there is no memory, or a fork is under way.
pub(crate) fn close_gate_at_exit() -> bool {
    extern "C" fn close() {
        let Some(gate) = GATE.peek() else { return };
        gate.closed.store(true, SeqCst);
        // Bounded, for the exiting thread may hold the very lock that a sweep is waiting for.
        for _ in (0..2000).take_while(|_| gate.inside.load(SeqCst) != 0) {
            nap(Duration::from_millis(1));
        }
    }
    GATE.get().is_ok() && at_exit_in_request(close)
}

/// Makes one call to a driver, unless the process is exiting or has no gate to close.
pub(crate) fn unless_exiting<T>(call: impl FnOnce() -> T) -> Option<T> {
    let gate = GATE.peek()?;
    // Either `close` sees that we are inside, or we see that it has closed.
    gate.inside.fetch_add(1, SeqCst);
    let result = (!gate.closed.load(SeqCst)).then(call);
    gate.inside.fetch_sub(1, SeqCst);
    result
}
