//! The trait that a monitor implements.

use super::blind_spot::BlindSpot;
use super::device::DeviceMonitor;
use super::known::KnownMappings;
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

    /// As [`start`](Self::start), inside a request: the first one in a forked child, or one that finds
    /// that it needs this monitor. The caller may hold any lock of its own. So this must not take the
    /// dynamic loader's lock or wait for a fork, and refuses if it would have to.
    fn start_in_request(&self) -> Result<(), Refusal> {
        self.start()
    }

    /// Promises to report every later change to these pages of host memory, for as long as they
    /// stay mapped. A cache calls it on every miss, with none of its own locks held. Like every
    /// method that a request calls, it must not take the dynamic loader's lock or wait for a fork.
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

    /// What the running monitor cannot hear in this process, apart from changes from a file's side.
    /// Under `monitors=auto` a cache asks after each [`watch`](Self::watch), so it must be cheap.
    ///
    /// When a blind spot appears, the monitor publishes [`Event::ANYTHING`](crate::Event::ANYTHING).
    /// For [`Unheard::Discards`](crate::Unheard::Discards) it need not, if every `watch` so far was
    /// in [`Role::Backup`].
    fn blind_spot(&self) -> Option<BlindSpot> {
        None
    }

    /// Looks into a [`Doubt`](crate::support::Doubt) that this monitor has raised, or has another
    /// thread do so and answers [`NotKnownYet`](crate::Unheard::NotKnownYet) meanwhile.
    /// It is called before a hit, with no lock held, whoever has raised
    /// the doubt, and also on a monitor that was never started.
    fn resolve_doubt(&self) {}

    /// Whether the mappings that hold `pages` are still those on which [`watch`](Self::watch) was
    /// called. It is for a monitor that can tell afterwards what it does not hear at the time.
    /// Under `monitors=auto` and `strict` a cache asks on each hit, unless hooks hear every mapping.
    fn still_watches(&self, _pages: AddrRange) -> bool {
        true
    }

    /// Whether a discard that has been published may have yet to drop some of `pages`. It is for a
    /// monitor that hears of a discard only beforehand. A cache asks before it pins pages that its
    /// caller has not asked for, and does without them if so.
    fn is_discarding(&self, _pages: AddrRange) -> bool {
        false
    }

    /// The monitor's record of which memory is anonymous, which spares a miss a question to the
    /// kernel. A cache believes it unless the monitor may have missed a mapping.
    fn known_mappings(&self) -> Option<&dyn KnownMappings> {
        None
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
    /// Another monitor watches the range as well. For a deferred monitor that other one has hooks
    /// on libc, and reports the range's reuse in time. For hooks it sees every call.
    Backup,
    /// No other monitor can be counted on.
    Sole,
    /// As `Sole`, and memory that can change from a file's side or through another mapping
    /// must be refused by a monitor that can tell.
    Strict,
}
