//! What has become of the caches of UCX, libfabric and Open MPI.

use mrcache_process::heap::{self, NoMemory};
use std::borrow::Cow;
use std::fmt::{self, Display};
use std::time::Duration;

/// What keeps a peer's cache fresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A cache of ours has taken its place.
    Replaced,
    /// It is known to have used our monitors.
    Fed,
    /// Our monitors are ready for it, and no cache is known to have used them.
    Ready,
    /// It keeps no registration.
    Off,
    /// It relies on a monitor of the peer's own.
    NotFed,
}

impl State {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Replaced => "replaced",
            Self::Fed => "fed",
            Self::Ready => "ready",
            Self::Off => "off",
            Self::NotFed => "not fed",
        }
    }
}

/// What a peer's cache has done, as far as we can see it.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerCounts {
    /// UCX tells nobody of its hits.
    pub hits: Option<u64>,
    /// Its misses.
    pub registrations: u64,
    /// The registrations whose pages were then dropped or replaced.
    pub invalidations: u64,
    /// The most that `registrations` has been above `invalidations`.
    pub peak_registrations: u64,
    /// The registrations that it was not allowed to keep.
    pub unwatchable: u64,
    /// The time in its own function for registering, if that can be timed.
    pub registering: Option<Duration>,
}

/// What the report says of a peer's cache.
#[derive(Clone, Debug)]
pub struct Status {
    /// What keeps it fresh.
    pub state: State,
    /// The reason for that, or what else there is to know. It may be empty.
    pub detail: Cow<'static, str>,
    /// They are added to the process's totals.
    pub counts: Option<PeerCounts>,
}

impl Status {
    /// A status without counts.
    pub fn new(state: State, detail: impl Display) -> Self {
        Self { state, detail: heap::text(detail), counts: None }
    }
}

pub(super) struct Peer {
    name: String,
    cache: String,
    status: Box<dyn Fn() -> Status + Send>,
}

impl Peer {
    pub(super) fn new(
        name: impl Display,
        cache: impl Display,
        status: impl Fn() -> Status + Send + 'static,
    ) -> Result<Self, NoMemory> {
        let (name, cache) = (heap::string(name)?, heap::string(cache)?);
        Ok(Self { name, cache, status: heap::boxed(status)? })
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.name == other.name && self.cache == other.cache
    }

    pub(super) fn line(&self) -> Line<'_> {
        Line { name: &self.name, cache: &self.cache, status: (self.status)() }
    }
}

/// A peer's cache at one moment.
pub(super) struct Line<'a> {
    pub(super) name: &'a str,
    pub(super) cache: &'a str,
    pub(super) status: Status,
}

/// A program loads many providers that it never uses. So a peer gets at most one line that says
/// `ready`, and only if it gets no other.
pub(super) fn lines(peers: &[Peer]) -> Vec<Line<'_>> {
    let mut lines = heap::collect(peers.iter().map(Peer::line)).unwrap_or_default();
    for index in (0..lines.len()).rev() {
        let is_of_same_peer = |line: &&Line<'_>| line.name == lines[index].name;
        if lines[index].status.state == State::Ready
            && lines.iter().filter(is_of_same_peer).count() > 1
        {
            lines.remove(index);
        }
    }
    lines
}

impl Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Status { state, detail, counts } = &self.status;
        write!(f, "{}: {}", self.name, state.name())?;
        if !self.cache.is_empty() {
            write!(f, " ({})", self.cache)?;
        }
        if let Some(counts) = counts {
            f.write_str("; ")?;
            counts.hits.map_or(Ok(()), |hits| write!(f, "hits: {hits}, "))?;
            let PeerCounts { registrations, invalidations, .. } = counts;
            write!(f, "registrations: {registrations}, invalidations: {invalidations}")?;
        }
        if detail.is_empty() { Ok(()) } else { write!(f, "; {detail}") }
    }
}
