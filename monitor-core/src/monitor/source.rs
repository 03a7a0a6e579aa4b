//! The trait that a monitor implements.

use super::device::DeviceMonitor;
use super::refusal::{Refusal, Unwatchable};
use crate::AddrRange;

/// A source of events. It is a `static`: once started, it runs until the process ends, and
/// publishes what it sees through [`notify`](crate::notify).
pub trait Monitor: Sync {
    /// The name in the `monitors` option: lower-case letters, digits, `-` and `_`.
    fn name(&self) -> &'static str;

    /// Starts the monitor, or says why it cannot run here.
    ///
    /// Called once for each user, from any thread, and again in a forked child.
    fn start(&self) -> Result<(), Refusal>;

    /// Promises to report every later change to these pages of host memory, for as long as they
    /// stay mapped. A cache calls it on every miss, with no lock held.
    fn watch(&self, range: AddrRange, role: Role) -> Result<(), Unwatchable>;

    /// Whether a call that changes pages can return before its event is published.
    /// If so, a cache calls [`settle`](Self::settle) on every hit.
    fn is_deferred(&self) -> bool {
        false
    }

    /// Waits until the events of all calls that have returned are published. In any role but
    /// [`Role::Backup`], also those of calls still returning whose addresses can be reused.
    ///
    /// Returns `false` if that could not be established in a bounded time.
    fn settle(&self, _role: Role) -> bool {
        true
    }

    /// Whether a deferred monitor learns of its events, and publishes them, only inside
    /// [`hold_hits`](crate::support::hold_hits). In [`Role::Backup`] a hit then need not call [`settle`](Self::settle) unless
    /// it meets such a span.
    fn holds_hits(&self) -> bool {
        false
    }

    /// Whether the monitor reports every mapping that libc makes, before the call returns. An
    /// address then cannot be reused unnoticed, so a deferred monitor beside this one may take
    /// [`Role::Backup`].
    fn reports_reuse(&self) -> bool {
        false
    }

    /// Whether the monitor hears from the kernel itself, and so sees a call however it was made.
    /// The `strict` option runs one such monitor, and one that
    /// [`reports_reuse`](Self::reports_reuse).
    fn sees_every_call(&self) -> bool {
        false
    }

    /// Offers a monitor of host memory to `monitors=auto` and to `strict`, which try the lowest
    /// rank first. `memhooks` has 100, `ucx` 200 and `uffd` 300. A monitor without a rank runs
    /// only when it is named.
    fn rank(&self) -> Option<u32> {
        None
    }

    /// The monitor's device side. A monitor that has one is never asked to watch host memory.
    fn as_device(&self) -> Option<&dyn DeviceMonitor> {
        None
    }
}

/// How much the caller relies on a monitor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Hooks on libc watch the range as well, and report its reuse in time.
    Backup,
    /// No other monitor can be counted on.
    Sole,
    /// As `Sole`, and memory that can change from a file's side or through another mapping
    /// must be refused by a monitor that can tell.
    Strict,
}
