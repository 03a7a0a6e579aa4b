//! Which monitors of host memory run, and starting them.

use super::host::{Host, is_hooks};
use super::{Hosts, Trust};
use crate::Error;
use crate::catalog::{Occasion, available_monitors, cannot_start, start, unavailable};
use crate::choice::Choice;
use monitor_core::{BlindSpot, Monitor, Unheard, Unwatchable};
use mrcache_process::heap;
use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};

const FOR_STRICT: &str = ", which `strict` needs,";

/// Whether a monitor can do something.
type Capability = fn(&dyn Monitor) -> bool;

/// What `strict` runs one monitor for, and the cargo feature of the built-in one that can do it.
const STRICT_NEEDS: [(Capability, &str); 2] = [
    (|monitor| monitor.reports_reuse(), "memhooks"),
    (|monitor| monitor.sees_every_call(), "uffd"),
];

impl Hosts {
    pub(crate) fn start(choice: &Choice, strict: bool, occasion: Occasion) -> Result<Self, Error> {
        let (trust, monitors) = match (strict, choice.is_auto()) {
            (false, true) => (Trust::AsDeclared, ranked()?),
            (false, false) => (Trust::Each, required(choice, false)?),
            (true, _) => (Trust::OnlyAll, required(choice, !choice.is_none())?),
        };
        let all = (0..u64::BITS).zip(monitors).map(|(position, it)| Host::new(position, it));
        let all = heap::collect(all).map_err(Error::no_memory)?;
        let hosts = Self { all, running: 0.into(), trust, secondary: OnceLock::new() };
        match trust {
            Trust::AsDeclared => hosts.start_primary(None, occasion),
            _ => hosts.start_all(choice, occasion)?,
        }
        Ok(hosts)
    }

    fn start_all(&self, choice: &Choice, occasion: Occasion) -> Result<(), Error> {
        let sees_every_call = |host: &Host| host.monitor().sees_every_call();
        let has_stand_in = self.trust == Trust::Each && self.all.iter().any(sees_every_call);
        for host in &self.all {
            match start(host.monitor(), occasion) {
                Ok(()) => _ = self.running.fetch_or(host.bit(), Release),
                Err(why) if why.is_for_a_tool() && has_stand_in && !sees_every_call(host) => {}
                Err(why) => {
                    let is_named = choice.named().any(|it| it.name() == host.monitor().name());
                    let role = if is_named { "" } else { FOR_STRICT };
                    return Err(cannot_start(host.monitor(), role, &why));
                }
            }
        }
        Ok(())
    }

    /// Goes on with the next monitor, because the primary has stopped.
    #[cold]
    pub(super) fn replace(&self, primary: &Host, why: Unwatchable) {
        mrcache_log::warn!(monitor = primary.monitor().name(), %why, "the monitor has stopped");
        self.start_primary(Some(primary), Occasion::Request);
    }

    /// Makes the first monitor that starts the primary, of those after one that has `stopped`.
    fn start_primary(&self, stopped: Option<&Host>, occasion: Occasion) {
        static WARNED: AtomicBool = AtomicBool::new(false);
        let mut later = self.after(stopped);
        let primary = later.find(|host| start(host.monitor(), occasion).is_ok());
        let (old, new) = (stopped.map_or(0, Host::bit), primary.map_or(0, Host::bit));
        _ = self.running.fetch_update(Release, Relaxed, |running| Some(running & !old | new));
        let Some(primary) = primary.map(Host::monitor) else {
            if !WARNED.swap(true, Relaxed) {
                mrcache_log::warn!(
                    "no monitor for host memory can run, so none is cached; mrcache-info says why"
                );
            }
            return;
        };
        match primary.blind_spot().filter(|spot| spot.unheard() != Unheard::NotKnownYet) {
            Some(spot) if !primary.sees_every_call() => _ = self.need_secondary(spot, occasion),
            Some(spot) => {
                mrcache_log::warn!(reason = spot.reason(), "host memory is served uncached")
            }
            None => {}
        }
    }

    /// Has a monitor run that covers the primary's blind spot, or says why none can.
    pub(super) fn need_secondary(&self, spot: BlindSpot, occasion: Occasion) -> Result<(), &str> {
        // Racing threads each try, because starting may wait for a lock that one of them holds.
        let outcome = self.secondary.get().unwrap_or_else(|| {
            let started = self.start_secondary(spot, occasion);
            self.secondary.get_or_init(|| started)
        });
        outcome.as_ref().copied().map_err(|why| &**why)
    }

    #[cold]
    fn start_secondary(
        &self,
        spot: BlindSpot,
        occasion: Occasion,
    ) -> Result<(), Cow<'static, str>> {
        let reason = spot.reason();
        let mut obstacle = Cow::from("this build lacks the cargo feature `uffd`");
        for host in self.after(self.hosts().next()).filter(|it| it.monitor().sees_every_call()) {
            let monitor = host.monitor().name();
            match start(host.monitor(), occasion) {
                Ok(()) => {
                    self.running.fetch_or(host.bit(), Release);
                    let message = "a second monitor covers what the first misses";
                    mrcache_log::info!(monitor, reason, "{message}");
                    return Ok(());
                }
                Err(why) => obstacle = heap::text(format_args!("`{monitor}` cannot start: {why}")),
            }
        }
        mrcache_log::warn!(reason, %obstacle, "no monitor covers these calls, so memory may be uncached");
        Err(obstacle)
    }

    fn after(&self, host: Option<&Host>) -> impl Iterator<Item = &Host> {
        self.all.iter().skip(host.map_or(0, |host| host.position() as usize + 1))
    }
}

type List = Vec<&'static dyn Monitor>;

/// The monitors that offer themselves, in the order of their ranks.
fn ranked() -> Result<List, Error> {
    let offered = available_monitors().filter(|it| it.rank().is_some() && it.as_device().is_none());
    let mut monitors = heap::collect(offered).map_err(Error::no_memory)?;
    monitors.sort_unstable_by_key(|monitor| monitor.rank());
    Ok(monitors)
}

/// The monitors that the user has named, and those that `strict` adds. Hooks come first, because
/// the role of the others depends on them.
fn required(choice: &Choice, strict: bool) -> Result<List, Error> {
    let named = choice.named().filter(|monitor| monitor.as_device().is_none());
    let mut monitors = heap::collect(named).map_err(Error::no_memory)?;
    for (can, feature) in STRICT_NEEDS.into_iter().filter(|_| strict) {
        if !monitors.iter().any(|&monitor| can(monitor)) {
            let best = ranked()?.into_iter().find(|&monitor| can(monitor)).ok_or_else(|| {
                let why = "this build lacks its cargo feature";
                unavailable(format_args!("monitor `{feature}`{FOR_STRICT} cannot start: {why}"))
            })?;
            heap::push(&mut monitors, best).map_err(Error::no_memory)?;
        }
    }
    let those = |are_hooks| monitors.iter().filter(move |&&it| is_hooks(it) == are_hooks).copied();
    heap::collect(those(true).chain(those(false))).map_err(Error::no_memory)
}
