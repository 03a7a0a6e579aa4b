//! Which monitors watch a cache's host memory, and what it asks of them.

use super::catalog::{available_monitors, require, start, unavailable};
use super::check::{Check, Verdict};
use super::choice::Choice;
use crate::terms::{Error, Uncached, UncachedReason};
use monitor_core::internal::heap;
use monitor_core::{AddrRange, Monitor, Role};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

const NO_MONITOR: Uncached =
    UncachedReason::NoMonitor.because("no monitor for host memory is running");
const UNSETTLED: Uncached =
    UncachedReason::Raced.because("a monitor could not catch up with its events");

/// Whether a monitor can do something.
type Capability = fn(&dyn Monitor) -> bool;

/// What `strict` runs one monitor for, and the cargo feature of the built-in one that can do it.
const STRICT_NEEDS: [(Capability, &str); 2] = [
    (|monitor| monitor.reports_reuse(), "memhooks"),
    (|monitor| monitor.sees_every_call(), "uffd"),
];

/// A monitor, with the answers that misses and hits need kept at hand.
struct Host {
    monitor: &'static dyn Monitor,
    /// It reports the reuse of an address before the call returns, as hooks on libc do.
    is_hooks: bool,
    is_deferred: bool,
}

impl Host {
    fn new(monitor: &'static dyn Monitor) -> Self {
        let is_deferred = monitor.is_deferred();
        Self { monitor, is_hooks: monitor.reports_reuse() && !is_deferred, is_deferred }
    }
}

pub(super) struct Hosts {
    /// Under `auto` these are candidates, in the order of their ranks. Otherwise they all run, and
    /// hooks come first, because the role of the others depends on them.
    all: Vec<Host>,
    /// Under `auto`, the position of the candidate that is running; past the end if none is.
    current: Option<AtomicUsize>,
    strict: bool,
    /// Whether the deferred monitors may count on hooks, and keep hits waiting only while they
    /// are publishing.
    may_back_up: bool,
}

impl Hosts {
    pub(super) fn start(choice: &Choice, strict: bool) -> Result<Self, Error> {
        let one_of_many = choice.is_auto() && !strict;
        let all = if one_of_many { ranked()? } else { start_all(choice, strict)? };
        let hosts = Self {
            may_back_up: !strict
                && all.iter().all(|host| !host.is_deferred || host.monitor.holds_hits()),
            all,
            current: one_of_many.then(AtomicUsize::default),
            strict,
        };
        hosts.start_first_from(0);
        Ok(hosts)
    }

    /// Under `auto`, runs the first candidate that starts, from the given one on.
    fn start_first_from(&self, from: usize) {
        static WARNED: AtomicBool = AtomicBool::new(false);
        let Some(current) = &self.current else { return };
        let first = (from..self.all.len()).find(|&at| start(self.all[at].monitor).is_ok());
        current.fetch_max(first.unwrap_or(self.all.len()), Release);
        if first.is_none() && !WARNED.swap(true, Relaxed) {
            tracing::warn!(
                "no monitor for host memory can run, so none is cached; mrcache-info says why"
            );
        }
    }

    /// The position of the first monitor that is running, and all that are.
    #[inline]
    fn running(&self) -> (usize, &[Host]) {
        match self.current.as_ref().map(|current| current.load(Acquire)) {
            Some(at) => (at, self.all.get(at..=at).unwrap_or_default()),
            None => (0, &self.all),
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.running().1.iter().map(|host| host.monitor.name())
    }

    /// Has the pages watched, and says what a hit on them must check.
    #[inline]
    pub(super) fn watch(&self, pages: AddrRange) -> Result<Check, Uncached> {
        // The hooks alone are the usual case, and asking them twice does no harm.
        match self.running().1 {
            [only] if only.is_hooks && only.monitor.watch(pages, Role::Sole).is_ok() => {
                Ok(Check::Nothing)
            }
            _ => self.watch_with_each(pages),
        }
    }

    #[inline(never)]
    fn watch_with_each(&self, pages: AddrRange) -> Result<Check, Uncached> {
        let (position, hosts) = self.running();
        let (mut outcome, mut hooked) = (Err(NO_MONITOR), false);
        for host in hosts {
            let check = if hooked && self.may_back_up { Check::Backup } else { Check::Sole };
            match host.monitor.watch(pages, self.role(check)) {
                Ok(()) if host.is_deferred => outcome = Ok(check),
                Ok(()) => {
                    hooked |= host.is_hooks;
                    outcome = outcome.or(Ok(Check::Nothing));
                }
                Err(why) if why.is_stopped() && self.current.is_some() => {
                    tracing::warn!(monitor = host.monitor.name(), %why, "the monitor has stopped");
                    self.start_first_from(position + 1);
                    return self.watch(pages);
                }
                Err(why) => {
                    let refused = Err(UncachedReason::Unwatchable.because(why.reason()));
                    if self.strict {
                        return refused;
                    }
                    outcome = outcome.or(refused);
                }
            }
        }
        outcome
    }

    /// Waits for the events that a hit must not pass.
    #[inline]
    pub(super) fn confirm(&self, check: Check) -> Verdict {
        let role = self.role(check);
        let is_settled = |host: &Host| !host.is_deferred || host.monitor.settle(role);
        if self.running().1.iter().all(is_settled) {
            Verdict::Fresh
        } else {
            Verdict::Unknown(UNSETTLED)
        }
    }

    #[inline]
    fn role(&self, check: Check) -> Role {
        match check {
            Check::Backup => Role::Backup,
            _ if self.strict => Role::Strict,
            _ => Role::Sole,
        }
    }
}

fn watches_hosts(monitor: &&'static dyn Monitor) -> bool {
    monitor.as_device().is_none()
}

/// The monitors that offer themselves, in the order of their ranks.
fn ranked() -> Result<Vec<Host>, Error> {
    let offered = available_monitors().filter(watches_hosts).filter(|it| it.rank().is_some());
    let mut hosts = heap::collect(offered.map(Host::new)).map_err(Error::no_memory)?;
    hosts.sort_unstable_by_key(|host| host.monitor.rank());
    Ok(hosts)
}

/// Starts the monitors that the user has named, and those that `strict` adds to them.
fn start_all(choice: &Choice, strict: bool) -> Result<Vec<Host>, Error> {
    const FOR_STRICT: &str = ", which `strict` needs,";
    let named = choice.named().filter(watches_hosts);
    let mut hosts = heap::collect(named.map(Host::new)).map_err(Error::no_memory)?;
    let named = hosts.len();
    for (can, feature) in STRICT_NEEDS.into_iter().filter(|_| strict && !choice.is_none()) {
        if !hosts.iter().any(|host| can(host.monitor)) {
            let best = ranked()?.into_iter().find(|host| can(host.monitor)).ok_or_else(|| {
                let why = "this build lacks its cargo feature";
                unavailable(format_args!("monitor `{feature}`{FOR_STRICT} cannot start: {why}"))
            })?;
            heap::push(&mut hosts, best).map_err(Error::no_memory)?;
        }
    }
    let mut roles = heap::collect((0..).zip(hosts)).map_err(Error::no_memory)?;
    roles.sort_unstable_by_key(|(at, host)| (!host.is_hooks, *at));
    for (at, host) in &roles {
        require(host.monitor, if *at < named { "" } else { FOR_STRICT })?;
    }
    heap::collect(roles.into_iter().map(|(_, host)| host)).map_err(Error::no_memory)
}
