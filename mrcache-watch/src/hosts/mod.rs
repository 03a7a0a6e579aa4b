//! Which monitors watch a cache's host memory, and what it asks of them.

mod auto;
mod host;
mod named;
mod reasons;

use super::check::Check;
use super::choice::Choice;
use crate::{Error, Uncached};
use auto::Auto;
use host::Host;
use monitor_core::{AddrRange, KnownMappings, Monitor, Role};
use named::Named;

pub(super) enum Hosts {
    Auto(Auto),
    /// The user has named them, or `strict` has.
    Named(Named),
}

impl Hosts {
    pub(super) fn start(choice: &Choice, strict: bool) -> Result<Self, Error> {
        if choice.is_auto() && !strict {
            Auto::start().map(Self::Auto)
        } else {
            Named::start(choice, strict).map(Self::Named)
        }
    }

    #[inline]
    fn hosts(&self) -> impl Iterator<Item = &Host> {
        let (listed, helper) = match self {
            Self::Auto(auto) => auto.running(),
            Self::Named(named) => (named.all(), None),
        };
        listed.iter().chain(helper)
    }

    /// The monitors that are running for this cache.
    pub(super) fn running(&self) -> impl Iterator<Item = &'static dyn Monitor> {
        self.hosts().map(Host::monitor)
    }

    /// A record of the mappings, if a monitor keeps one that can be believed.
    #[inline]
    pub(super) fn known_mappings(&self) -> Option<&'static dyn KnownMappings> {
        match self {
            Self::Auto(auto) => auto.known_mappings(),
            Self::Named(_) => None,
        }
    }

    #[inline]
    pub(super) fn is_known_to_be_anonymous(&self, pages: AddrRange) -> bool {
        self.known_mappings().is_some_and(|known| known.is_anonymous(pages))
    }

    /// Has the pages watched, and says what a hit on them must check.
    #[inline]
    pub(super) fn watch(&self, pages: AddrRange) -> Result<Check, Uncached> {
        match self {
            Self::Auto(auto) => auto.watch(pages),
            Self::Named(named) => named.watch(pages),
        }
    }

    /// A check that is enough for anything that [`watch`](Self::watch) has accepted.
    pub(super) fn check(&self) -> Check {
        match self {
            Self::Auto(auto) => auto.check(),
            Self::Named(_) => Check::Sole,
        }
    }

    /// Waits for the events that a hit must not pass. Returns `false` if they did not come in time.
    #[inline]
    pub(super) fn settle(&self, check: Check) -> bool {
        let role = match self {
            Self::Named(named) => named.role(check),
            Self::Auto(_) if check == Check::Sole => Role::Sole,
            Self::Auto(_) => Role::Backup,
        };
        self.hosts().all(|host| !host.is_deferred() || host.monitor().settle(role))
    }

    /// Whether each monitor finds `pages` in the mappings that it was asked to watch.
    pub(super) fn still_watch(&self, pages: AddrRange) -> bool {
        self.running().all(|monitor| monitor.still_watches(pages))
    }
}
