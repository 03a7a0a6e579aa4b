//! Monitors that the user has named, and those that `strict` adds. They all run.

use super::host::{Host, NO_MONITOR};
use crate::catalog::{cannot_start, start, unavailable};
use crate::check::Check;
use crate::choice::Choice;
use crate::{Error, Uncached, UncachedReason};
use monitor_core::{AddrRange, Monitor, Role};
use mrcache_process::heap;

/// Whether a monitor can do something.
type Capability = fn(&dyn Monitor) -> bool;

/// What `strict` runs one monitor for, and the cargo feature of the built-in one that can do it.
const STRICT_NEEDS: [(Capability, &str); 2] = [
    (|monitor| monitor.reports_reuse(), "memhooks"),
    (|monitor| monitor.sees_every_call(), "uffd"),
];

pub(crate) struct Named {
    /// Hooks come first, because the role of the others depends on them.
    all: Vec<Host>,
    strict: bool,
    /// Whether the deferred monitors may count on hooks.
    may_back_up: bool,
}

impl Named {
    pub(super) fn start(choice: &Choice, strict: bool) -> Result<Self, Error> {
        let all = start_all(choice, strict)?;
        Ok(Self { may_back_up: !strict && all.iter().all(Host::can_back_up), all, strict })
    }

    #[inline]
    pub(super) fn all(&self) -> &[Host] {
        &self.all
    }

    /// Memory is cached if any monitor watches it, and under `strict` only if all do.
    pub(super) fn watch(&self, pages: AddrRange) -> Result<Check, Uncached> {
        let (mut outcome, mut hooked) = (Err(NO_MONITOR), false);
        for host in &self.all {
            let check = if hooked && self.may_back_up { Check::Backup } else { Check::Sole };
            match host.monitor().watch(pages, self.role(check)) {
                Ok(()) if host.is_deferred() => outcome = Ok(check),
                Ok(()) => {
                    hooked |= host.is_hooks();
                    outcome = outcome.or(Ok(Check::Nothing));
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

    #[inline]
    pub(super) fn role(&self, check: Check) -> Role {
        match check {
            Check::Backup => Role::Backup,
            _ if self.strict => Role::Strict,
            _ => Role::Sole,
        }
    }
}

fn start_all(choice: &Choice, strict: bool) -> Result<Vec<Host>, Error> {
    const FOR_STRICT: &str = ", which `strict` needs,";
    let mut hosts =
        heap::collect(choice.named().filter_map(Host::new)).map_err(Error::no_memory)?;
    let named = hosts.len();
    for (can, feature) in STRICT_NEEDS.into_iter().filter(|_| strict && !choice.is_none()) {
        if !hosts.iter().any(|host| can(host.monitor())) {
            let best =
                Host::ranked()?.into_iter().find(|host| can(host.monitor())).ok_or_else(|| {
                    let why = "this build lacks its cargo feature";
                    unavailable(format_args!("monitor `{feature}`{FOR_STRICT} cannot start: {why}"))
                })?;
            heap::push(&mut hosts, best).map_err(Error::no_memory)?;
        }
    }
    let mut roles = heap::collect((0..).zip(hosts)).map_err(Error::no_memory)?;
    roles.sort_unstable_by_key(|(at, host)| (!host.is_hooks(), *at));
    let has_stand_in = !strict && roles.iter().any(|(_, host)| host.monitor().sees_every_call());
    let mut running = Vec::new();
    for (at, host) in roles {
        let monitor = host.monitor();
        match start(monitor) {
            Ok(()) => heap::push(&mut running, host).map_err(Error::no_memory)?,
            Err(why) if why.is_for_a_tool() && has_stand_in && !monitor.sees_every_call() => {}
            Err(why) => {
                return Err(cannot_start(monitor, if at < named { "" } else { FOR_STRICT }, &why));
            }
        }
    }
    Ok(running)
}
