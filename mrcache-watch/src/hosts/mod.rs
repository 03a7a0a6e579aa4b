//! The monitors of host memory, and the one policy by which they are asked.
//!
//! The first monitor that runs is the *primary*, and any others are *secondaries*. A range may be
//! cached if those that have accepted it hear every change between them. The settings decide only
//! which monitors run, and how far one of them is trusted on its own: see [`Trust`].

mod host;
mod reasons;
mod start;

use crate::catalog::Occasion;
use crate::check::Check;
use crate::{Uncached, UncachedReason};
use host::Host;
use monitor_core::{AddrRange, BlindSpot, KnownMappings, Monitor, Role, Unheard, Unwatchable};
use reasons::with_obstacle;
use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

const NO_MONITOR: Uncached =
    UncachedReason::NoMonitor.because("no monitor for host memory is running");

/// How far one monitor's word is enough.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// `monitors=auto`: up to the blind spot that it declares. A secondary is started to cover that.
    AsDeclared,
    /// The user has named the monitors, so any one of them is enough.
    Each,
    /// `strict`: every monitor must accept the range.
    OnlyAll,
}

pub(crate) struct Hosts {
    /// The monitors that run or may be started, in the order in which they are asked.
    all: Vec<Host>,
    /// A bit for each of them that runs.
    running: AtomicU64,
    trust: Trust,
    /// Once a secondary has been needed, whether one has started, or why not.
    secondary: OnceLock<Result<(), Cow<'static, str>>>,
}

impl Hosts {
    /// The monitors that are running, the primary first.
    #[inline]
    fn hosts(&self) -> impl Iterator<Item = &Host> {
        let mut left = self.running.load(Acquire);
        std::iter::from_fn(move || {
            let host = self.all.get(left.trailing_zeros() as usize)?;
            left &= left.wrapping_sub(1);
            Some(host)
        })
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = &'static dyn Monitor> {
        self.hosts().map(Host::monitor)
    }

    /// What `host` cannot hear, as far as that matters under these settings.
    #[inline]
    fn blind_spot(&self, host: &Host) -> Option<BlindSpot> {
        (self.trust == Trust::AsDeclared).then(|| host.monitor().blind_spot())?
    }

    /// Why nothing can be trusted for now, if the primary has yet to find out what it cannot hear.
    pub(crate) fn not_known_yet(&self) -> Option<Uncached> {
        let spot = self.blind_spot(self.hosts().next()?)?;
        (spot.unheard() == Unheard::NotKnownYet)
            .then(|| UncachedReason::Unwatchable.because(spot.reason()))
    }

    /// A record of the mappings, if the primary keeps one that can be believed.
    #[inline]
    pub(crate) fn known_mappings(&self) -> Option<&'static dyn KnownMappings> {
        let primary = self.hosts().next().filter(|_| self.trust == Trust::AsDeclared)?;
        primary.known_mappings().filter(|_| self.blind_spot(primary).is_none_or(hears_mappings))
    }

    /// Has the pages watched, and says what a hit on them must check.
    #[inline]
    pub(crate) fn watch(&self, pages: AddrRange) -> Result<Check, Uncached> {
        // The hooks alone are the usual case. A watch may itself find a blind spot.
        if self.trust == Trust::AsDeclared
            && let Some(hooks) = self.hosts().next().filter(|it| it.is_hooks()).map(Host::monitor)
            && hooks.blind_spot().is_none()
            && hooks.watch(pages, Role::Sole).is_ok()
            && hooks.blind_spot().is_none()
        {
            return Ok(Check::Nothing);
        }
        self.watch_in_full(pages)
    }

    /// The primary, if it is hooks that may miss discards and nothing else.
    fn hooks_that_miss_discards(&self) -> Option<&Host> {
        let hooks = self.hosts().next().filter(|primary| primary.is_hooks());
        hooks.filter(|hooks| self.blind_spot(hooks).is_some_and(hears_mappings))
    }

    pub(crate) fn miss_only_discards(&self) -> bool {
        self.hooks_that_miss_discards().is_some()
    }

    /// As [`watch`](Self::watch), for a caller who sees discards by other means. Hooks that miss
    /// only those then need no secondary, which refuses several kinds of shared memory.
    pub(crate) fn watch_mappings(&self, pages: AddrRange) -> Result<Check, Uncached> {
        let accepts = |hooks: &Host| hooks.monitor().watch(pages, Role::Backup).is_ok();
        match self.hooks_that_miss_discards().is_some_and(accepts) && self.miss_only_discards() {
            true => Ok(Check::Nothing),
            false => self.watch(pages),
        }
    }

    #[inline(never)]
    fn watch_in_full(&self, pages: AddrRange) -> Result<Check, Uncached> {
        loop {
            let primary = self.hosts().next().ok_or(NO_MONITOR)?;
            match self.watch_under(primary, pages) {
                Err(why) if why.is_stopped() && self.trust == Trust::AsDeclared => {
                    self.replace(primary, why);
                }
                Err(why) => return Err(UncachedReason::Unwatchable.because(why.reason())),
                Ok(check) => return Ok(check),
            }
        }
    }

    fn watch_under(&self, primary: &Host, pages: AddrRange) -> Result<Check, Unwatchable> {
        let is_actual = |spot: &BlindSpot| spot.unheard() != Unheard::DiscardsSoon;
        // Hooks that are never relied on alone need not retire anything when a ring appears.
        if primary.is_hooks() && self.blind_spot(primary).is_some() {
            primary.monitor().watch(pages, Role::Backup)?;
            if let Some(spot) = self.blind_spot(primary) {
                let covered = self.ask_secondaries(primary, Ok(()), Some(spot), pages);
                if covered.is_ok() || is_actual(&spot) {
                    return covered;
                }
            }
        }
        let answer = primary.monitor().watch(pages, self.role(Check::Sole));
        match self.blind_spot(primary).filter(is_actual) {
            None if self.trust == Trust::AsDeclared => answer.map(|()| primary.check()),
            spot => self.ask_secondaries(primary, answer, spot, pages),
        }
    }

    /// Adds the word of the other monitors to the `answer` of the primary, which cannot hear `spot`.
    fn ask_secondaries(
        &self,
        primary: &Host,
        answer: Result<(), Unwatchable>,
        spot: Option<BlindSpot>,
        pages: AddrRange,
    ) -> Result<Check, Unwatchable> {
        if self.trust != Trust::Each {
            answer?;
        }
        let uncovered = |spot: BlindSpot, why: &str| with_obstacle(spot.reason(), why);
        if let Some(spot) = spot {
            if spot.unheard() == Unheard::NotKnownYet || primary.monitor().sees_every_call() {
                return Err(Unwatchable::new(spot.reason()));
            }
            self.need_secondary(spot, Occasion::Request)
                .map_err(|why| Unwatchable::new(uncovered(spot, why)))?;
        }
        let mut outcome = answer.map(|()| primary.check());
        let mut is_hooked = answer.is_ok() && primary.is_hooks();
        let mut is_covered = spot.is_none();
        for host in self.hosts().filter(|host| host.position() > primary.position()) {
            let check = self.check_of_secondary(host, is_hooked, spot);
            // Hooks that hear every mapping leave a secondary only the discards.
            let answer = match self.blind_spot(host).filter(|_| !spot.is_some_and(hears_mappings)) {
                Some(own) => Err(Unwatchable::new(own.reason())),
                None => host.monitor().watch(pages, self.role(check)),
            };
            outcome = match (answer, spot) {
                (Ok(()), None) if !host.is_deferred() => outcome.or(Ok(Check::Nothing)),
                (Ok(()), _) => Ok(outcome.map_or(check, |so_far| so_far.max(check))),
                (Err(why), Some(spot)) => Err(Unwatchable::new(uncovered(spot, why.reason())))?,
                (Err(why), None) if self.trust == Trust::OnlyAll => Err(why)?,
                (Err(why), None) => outcome.or(Err(why)),
            };
            is_hooked |= answer.is_ok() && host.is_hooks();
            is_covered = true;
        }
        // The secondary may have stopped, after it had become the primary.
        spot.filter(|_| !is_covered).map_or(outcome, |spot| Err(Unwatchable::new(spot.reason())))
    }

    /// A secondary only backs up hooks that report the reuse of every address.
    fn check_of_secondary(&self, host: &Host, is_hooked: bool, spot: Option<BlindSpot>) -> Check {
        let may_back_up = self.trust != Trust::OnlyAll && spot.is_none_or(hears_mappings);
        if may_back_up && is_hooked && host.can_back_up() { Check::Backup } else { Check::Sole }
    }

    #[inline]
    fn role(&self, check: Check) -> Role {
        match check {
            Check::Backup => Role::Backup,
            _ if self.trust == Trust::OnlyAll => Role::Strict,
            _ => Role::Sole,
        }
    }

    /// Whether a mapping can be made without a monitor's reporting it before the call returns.
    pub(crate) fn may_miss_mappings(&self) -> bool {
        let mut hosts = self.hosts();
        hosts.next().is_some_and(|primary| {
            let (is_hooked, spot) = (primary.is_hooks(), self.blind_spot(primary));
            let is_sole = |host| self.check_of_secondary(host, is_hooked, spot) == Check::Sole;
            let is_needed = spot.is_some() || self.trust == Trust::OnlyAll;
            primary.is_deferred() || is_needed && hosts.any(is_sole)
        })
    }

    /// Waits for the events that a hit must not pass. Returns `false` if they did not come in time.
    #[inline]
    pub(crate) fn settle(&self, check: Check) -> bool {
        self.hosts().all(|host| !host.is_deferred() || host.monitor().settle(self.role(check)))
    }

    /// Whether each monitor finds `pages` in the mappings that it was asked to watch.
    pub(crate) fn still_watch(&self, pages: AddrRange) -> bool {
        self.running().all(|monitor| monitor.still_watches(pages))
    }
}

/// Whether a monitor with this blind spot still hears every change to the mappings themselves.
#[inline]
fn hears_mappings(spot: BlindSpot) -> bool {
    matches!(spot.unheard(), Unheard::DiscardsSoon | Unheard::Discards)
}
