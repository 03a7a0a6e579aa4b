//! `monitors=auto`: run what this process needs, and no more.
//!
//! The *leader* is the first monitor, by rank, that starts. In most processes that is the hooks,
//! and they are enough. A leader that has a blind spot gets a *helper*, which hears every call from
//! the kernel. Whatever the two cannot cover is served uncached.

use super::host::{Host, NO_MONITOR};
use super::reasons::with_obstacle;
use crate::catalog::start;
use crate::check::Check;
use crate::{Error, Uncached, UncachedReason};
use monitor_core::{AddrRange, BlindSpot, KnownMappings, Role, Unheard, Unwatchable};
use mrcache_process::heap;
use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

pub(crate) struct Auto {
    /// They are in the order of their ranks.
    candidates: Vec<Host>,
    /// The leader's position, which is past the end if no candidate can run.
    leader: AtomicUsize,
    /// Once a helper has been needed, its position or why there is none.
    helper: OnceLock<Result<usize, Cow<'static, str>>>,
}

impl Auto {
    pub(super) fn start() -> Result<Self, Error> {
        let auto = Self { candidates: Host::ranked()?, leader: 0.into(), helper: OnceLock::new() };
        auto.lead_from(0);
        Ok(auto)
    }

    /// Makes the first candidate that starts the leader, from the given position on.
    fn lead_from(&self, from: usize) {
        static WARNED: AtomicBool = AtomicBool::new(false);
        let end = self.candidates.len();
        let first = (from..end).find(|&at| start(self.candidates[at].monitor()).is_ok());
        self.leader.fetch_max(first.unwrap_or(end), Release);
        let Some(leader) = first.map(|at| self.candidates[at].monitor()) else {
            if !WARNED.swap(true, Relaxed) {
                mrcache_log::warn!(
                    "no monitor for host memory can run, so none is cached; mrcache-info says why"
                );
            }
            return;
        };
        match leader.blind_spot().filter(|spot| spot.unheard() != Unheard::NotKnownYet) {
            Some(spot) if !leader.sees_every_call() => _ = self.helper(spot),
            Some(spot) => {
                mrcache_log::warn!(reason = spot.reason(), "host memory is served uncached")
            }
            None => {}
        }
    }

    #[inline]
    fn leader(&self) -> Option<&Host> {
        self.candidates.get(self.leader.load(Acquire))
    }

    /// The leader, as a list of one or none, and its helper.
    #[inline]
    pub(super) fn running(&self) -> (&[Host], Option<&Host>) {
        let at = self.leader.load(Acquire);
        let helper = self.helper.get().and_then(|helper| helper.as_ref().ok());
        let helper = helper.filter(|&&helper| helper > at).map(|&helper| &self.candidates[helper]);
        (self.candidates.get(at..=at).unwrap_or_default(), helper)
    }

    #[inline]
    pub(super) fn known_mappings(&self) -> Option<&'static dyn KnownMappings> {
        let leader = self.leader()?;
        leader.known_mappings().filter(|_| leader.monitor().blind_spot().is_none_or(hears_mappings))
    }

    /// A check that is enough for anything that has been watched.
    pub(super) fn check(&self) -> Check {
        let ([leader], helper) = self.running() else { return Check::Nothing };
        match helper.zip(leader.monitor().blind_spot()) {
            Some((helper, spot)) => check_with_helper(leader, helper, spot),
            None if leader.is_deferred() => Check::Sole,
            None => Check::Nothing,
        }
    }

    #[inline]
    pub(super) fn watch(&self, pages: AddrRange) -> Result<Check, Uncached> {
        // The hooks alone are the usual case. A watch may itself find a blind spot.
        if let Some(hooks) = self.leader().filter(|it| it.is_hooks()).map(Host::monitor)
            && hooks.blind_spot().is_none()
            && hooks.watch(pages, Role::Sole).is_ok()
            && hooks.blind_spot().is_none()
        {
            return Ok(Check::Nothing);
        }
        self.watch_with_care(pages)
    }

    #[inline(never)]
    fn watch_with_care(&self, pages: AddrRange) -> Result<Check, Uncached> {
        loop {
            let position = self.leader.load(Acquire);
            let leader = self.candidates.get(position).ok_or(NO_MONITOR)?;
            match self.watch_under(leader, pages) {
                Err(why) if why.is_stopped() => {
                    let monitor = leader.monitor().name();
                    mrcache_log::warn!(monitor, %why, "the monitor has stopped");
                    self.lead_from(position + 1);
                }
                outcome => {
                    return outcome
                        .map_err(|why| UncachedReason::Unwatchable.because(why.reason()));
                }
            }
        }
    }

    fn watch_under(&self, leader: &Host, pages: AddrRange) -> Result<Check, Unwatchable> {
        let monitor = leader.monitor();
        let is_actual = |spot: &BlindSpot| spot.unheard() != Unheard::DiscardsSoon;
        // Hooks that are never relied on alone need not retire anything when a ring appears.
        if leader.is_hooks() && monitor.blind_spot().is_some() {
            monitor.watch(pages, Role::Backup)?;
            if let Some(spot) = monitor.blind_spot() {
                let covered = self.cover(leader, spot, pages);
                if covered.is_ok() || is_actual(&spot) {
                    return covered;
                }
            }
        }
        monitor.watch(pages, Role::Sole)?;
        match monitor.blind_spot().filter(is_actual) {
            Some(spot) => self.cover(leader, spot, pages),
            None if leader.is_deferred() => Ok(Check::Sole),
            None => Ok(Check::Nothing),
        }
    }

    /// Has the helper watch `pages` for what the leader cannot hear.
    fn cover(
        &self,
        leader: &Host,
        spot: BlindSpot,
        pages: AddrRange,
    ) -> Result<Check, Unwatchable> {
        if spot.unheard() == Unheard::NotKnownYet || leader.monitor().sees_every_call() {
            return Err(Unwatchable::new(spot.reason()));
        }
        let refuse = |obstacle: &str| Unwatchable::new(with_obstacle(spot.reason(), obstacle));
        let helper = self.helper(spot).map_err(refuse)?;
        let check = check_with_helper(leader, helper, spot);
        // Hooks that hear every mapping leave the helper only the discards.
        if let Some(own) = helper.monitor().blind_spot().filter(|_| !hears_mappings(spot)) {
            return Err(refuse(own.reason()));
        }
        let role = if check == Check::Backup { Role::Backup } else { Role::Sole };
        helper.monitor().watch(pages, role).map(|()| check).map_err(|why| refuse(why.reason()))
    }

    /// The helper, which is started on first need, or why there is none.
    fn helper(&self, spot: BlindSpot) -> Result<&Host, &str> {
        // Racing threads each try, because starting may wait for a lock that one of them holds.
        let helper = self.helper.get().unwrap_or_else(|| {
            let started = self.start_helper(spot);
            self.helper.get_or_init(|| started)
        });
        helper.as_ref().map(|&at| &self.candidates[at]).map_err(|why| &**why)
    }

    #[cold]
    fn start_helper(&self, spot: BlindSpot) -> Result<usize, Cow<'static, str>> {
        let reason = spot.reason();
        let mut obstacle = Cow::from("this build lacks the cargo feature `uffd`");
        let later = self.candidates.iter().enumerate().skip(self.leader.load(Acquire) + 1);
        for (at, host) in later.filter(|(_, host)| host.monitor().sees_every_call()) {
            let monitor = host.monitor().name();
            match start(host.monitor()) {
                Ok(()) => {
                    mrcache_log::info!(
                        monitor,
                        reason,
                        "a second monitor covers what the first misses"
                    );
                    return Ok(at);
                }
                Err(why) => obstacle = heap::text(format_args!("`{monitor}` cannot start: {why}")),
            }
        }
        mrcache_log::warn!(reason, %obstacle, "no monitor covers these calls, so memory may be uncached");
        Err(obstacle)
    }
}

/// Whether a monitor with this blind spot still hears every change to the mappings themselves.
#[inline]
fn hears_mappings(spot: BlindSpot) -> bool {
    matches!(spot.unheard(), Unheard::DiscardsSoon | Unheard::Discards)
}

fn check_with_helper(leader: &Host, helper: &Host, spot: BlindSpot) -> Check {
    let is_backup = leader.is_hooks() && hears_mappings(spot) && helper.can_back_up();
    if is_backup { Check::Backup } else { Check::Sole }
}
