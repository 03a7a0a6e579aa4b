//! Passing `tracing` events to a C callback.

mod panics;

use crate::boundary::args::Opaque;
use crate::boundary::codes::{MRCACHE_ERR_BAD_ARGUMENT, MRCACHE_ERR_STILL_HELD};
use crate::boundary::error::{Failure, guard};
use crate::boundary::reserve::with_reserve;
use crate::boundary::sanitizer::{Order, call_program};
use crate::boundary::text::write_cut;
use monitor_core::support::is_inside_subscriber;
use mrcache_process::ThreadKey;
use mrcache_process::{Freed, Published, heap};
use std::ffi::{c_char, c_int, c_void};
use std::fmt::{self, Debug};
use std::ptr::{dangling_mut, null_mut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// A bug in the library.
pub const MRCACHE_LOG_ERROR: u32 = 1;
/// Trouble that no call returns: no monitor starts, one stops, a deregistration fails.
pub const MRCACHE_LOG_WARN: u32 = 2;
/// Monitors that start, and why others do not.
pub const MRCACHE_LOG_INFO: u32 = 3;
/// Each miss, eviction and refusal. A hit is never logged.
pub const MRCACHE_LOG_DEBUG: u32 = 4;

/// Gets a message, with no final newline, which lasts until it returns.
pub type mrcache_log_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, level: u32, message: *const c_char)>;

struct Sink {
    level: u32,
    callback: unsafe extern "C" fn(*mut c_void, u32, *const c_char),
    context: Opaque,
}

static SINK: Published<Sink, Freed> = Published::freeing();
/// The highest level ever asked for, so that an unwanted message costs one load.
static CEILING: AtomicU32 = AtomicU32::new(0);
/// This is not null while the thread is inside the callback.
static IN_CALLBACK: ThreadKey = ThreadKey::new(None);

/// A callback is set before it runs, and has finished by the time that it has been replaced.
static SET: Order = Order::new();
static FINISHED: Order = Order::new();

/// How long a subscriber waits for the old callback, which may in turn be waiting for it.
const SUBSCRIBERS_PATIENCE: Duration = Duration::from_secs(2);

fn level_of(metadata: &Metadata) -> u32 {
    match *metadata.level() {
        Level::ERROR => MRCACHE_LOG_ERROR,
        Level::WARN => MRCACHE_LOG_WARN,
        Level::INFO => MRCACHE_LOG_INFO,
        _ => MRCACHE_LOG_DEBUG,
    }
}

impl Sink {
    fn pass_on(&self, event: &Event) {
        let level = level_of(event.metadata());
        if level > self.level || !IN_CALLBACK.get().is_null() {
            return;
        }
        let text = fmt::from_fn(|f| {
            // The macros put the message first.
            event.record(&mut |field: &Field, value: &dyn Debug| {
                let _ = match field.name() {
                    "message" => write!(f, "{value:?}"),
                    name => write!(f, "; {name}: {value:?}"),
                };
            });
            Ok(())
        });
        let mut message = [0; 1024];
        // SAFETY: the buffer has that size, the key has no destructor, and the header's rules.
        unsafe {
            write_cut(message.as_mut_ptr(), message.len(), &text);
            if IN_CALLBACK.set(dangling_mut()) {
                SET.observe();
                call_program(|| (self.callback)(self.context.get(), level, message.as_ptr()));
                FINISHED.announce();
                IN_CALLBACK.set(null_mut());
            }
        }
    }
}

struct Forwarder;

impl Subscriber for Forwarder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && level_of(metadata) <= CEILING.load(Relaxed)
    }

    fn event(&self, event: &Event) {
        // A message for which there is no memory is lost.
        let _ = SINK.read(|sink| sink.map(|sink| sink.pass_on(event)));
    }

    // `enabled` refuses every span.
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Sends the messages up to an MRCACHE_LOG_ `level` to `callback`, in place of any earlier one.
/// With a null callback, as at the start, nothing is logged: the library itself never prints.
/// That call needs no memory. A message for which there is none is lost.
///
/// Ownership: `context` must last until the next call returns; the old callback has then finished.
/// Threads: any. The callback runs on any thread, several at once, and never inside a memory hook.
/// Hold no lock here that it takes. It may call the library, and is not told what those calls log;
/// only this function then gives MRCACHE_ERR_BAD_ARGUMENT. A subscriber that calls this waits two
/// seconds at most for the old callback, and then gets MRCACHE_ERR_STILL_HELD.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_set_log(
    level: u32,
    callback: mrcache_log_fn,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        if !IN_CALLBACK.get().is_null() {
            let text = "the log callback cannot be replaced from inside itself";
            return Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
        }
        let mut sink = None;
        if let Some(callback) = callback {
            if !(MRCACHE_LOG_ERROR..=MRCACHE_LOG_DEBUG).contains(&level) {
                let text = format_args!("the level {level} is no MRCACHE_LOG_");
                return Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
            }
            let context = Opaque::new(context);
            sink = Some(heap::boxed(Sink { level, callback, context })?);
            if CEILING.load(Relaxed) == 0 {
                // The library has its own copy of `tracing`, so only a racing call can have set one.
                let _ = with_reserve(|| tracing::subscriber::set_global_default(Forwarder))?;
            }
            CEILING.fetch_max(level, Relaxed);
        }
        SET.announce();
        let patience = if is_inside_subscriber() { SUBSCRIBERS_PATIENCE } else { Duration::MAX };
        if !SINK.replace_and_free(sink, patience) {
            let text = "the log callback has been replaced, but the old one is still running";
            return Err(Failure::new(MRCACHE_ERR_STILL_HELD, text));
        }
        FINISHED.observe();
        Ok(())
    })
}
