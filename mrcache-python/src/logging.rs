//! Passing `tracing`'s events to the logger `mrcache`.
//!
//! An event may come from a thread of the library, or from under a lock that a holder of the GIL is
//! waiting for. So it is queued, and the next call that is not a hit delivers it.

use crate::types;
use mrcache_process::{PerProcess, lock};
use pyo3::prelude::*;
use std::fmt::{Debug, Write};
use std::mem;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Records beyond this many are lost, until some are delivered.
const MOST_QUEUED: usize = 4096;

/// A level of `logging`, and a message.
type Record = (u32, String);

/// A forked child starts with a queue of its own, as its parent's may have been locked.
static QUEUE: PerProcess<Mutex<Vec<Record>>> = PerProcess::new();
/// The logger's effective level at the latest call.
static LEVEL: AtomicU32 = AtomicU32::new(u32::MAX);

pub(crate) fn start() {
    // The module has its own copy of `tracing`, so only an earlier import can have set one.
    _ = tracing::subscriber::set_global_default(Forwarder);
}

pub(crate) fn follow_level(py: Python<'_>) -> PyResult<()> {
    LEVEL.store(types::call(py, "log_level", ())?.extract()?, Relaxed);
    Ok(())
}

pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    let records = queue().map(|mut queue| mem::take(&mut *queue)).unwrap_or_default();
    records.into_iter().try_for_each(|record| types::call(py, "log", record).map(drop))
}

fn queue() -> Option<MutexGuard<'static, Vec<Record>>> {
    Some(lock(QUEUE.get().ok()?))
}

fn level_of(metadata: &Metadata<'_>) -> u32 {
    match *metadata.level() {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        _ => 10,
    }
}

struct Forwarder;

impl Subscriber for Forwarder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && level_of(metadata) >= LEVEL.load(Relaxed)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        // The macros put the message first.
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, "; {name}: {value:?}"),
            };
        });
        if let Some(mut queue) = queue().filter(|queue| queue.len() < MOST_QUEUED) {
            queue.push((level_of(event.metadata()), text));
        }
    }

    // `enabled` refuses every span.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
