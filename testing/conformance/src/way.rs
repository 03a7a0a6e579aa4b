//! Ways for pages to change as data, and the rules that say what each monitor set must make of one.

use crate::monitor_set::MonitorSet;
use crate::outcome::{Attempt, Outcome};
use crate::route::Route;
use crate::trial::Trial;

/// A kernel's major and minor version.
pub(crate) type Linux = (u32, u32);

/// What is cached before the change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Anonymous,
    Hugetlb,
    /// Any mapping of a file in memory, shared or private.
    Shmem,
    /// A private mapping of a file on disk.
    DiskFile,
    SharedAnonymous,
    SystemV,
}

impl Memory {
    fn has_userfaultfd(self, linux: Linux) -> bool {
        match self {
            Self::Anonymous => true,
            Self::Hugetlb | Self::Shmem | Self::SharedAnonymous => linux >= (5, 19),
            Self::DiskFile => linux >= (6, 7),
            Self::SystemV => false,
        }
    }
}

/// Who can know of a change. The hooks can only if its route leads through patched code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    /// There is a call, and the kernel reports it.
    Reported,
    /// The kernel's report is still on its way, so only a hit that asks for it is safe.
    ReportedLate,
    /// The kernel keeps quiet about the call, but a hit can find another mapping in its place.
    Replaced,
    /// There is a call, but the kernel keeps quiet.
    CallOnly,
    /// No call names the memory.
    Invisible,
    /// No monitor is needed.
    NotNeeded,
    /// From this kernel on no monitor is needed. Before it, there is only the call.
    NotNeededSince(Linux),
}

/// One way for pages to change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Way {
    pub(crate) name: &'static str,
    /// For the coverage table.
    pub(crate) what: &'static str,
    pub(crate) routes: &'static [Route],
    memory: Memory,
    sign: Sign,
    /// Whether the call is one of those that UCX hooks.
    is_ucxs: bool,
    /// Whether libc forks between the two requests. Before Linux 5.12 that retires every entry.
    forks: bool,
    pub(crate) since: Linux,
    pub(crate) act: fn(&mut Trial) -> Attempt,
}

impl Way {
    /// A call on anonymous memory, by any route but io_uring, which the kernel reports.
    pub(crate) const fn new(
        name: &'static str,
        what: &'static str,
        act: fn(&mut Trial) -> Attempt,
    ) -> Self {
        let routes = &[Route::Libc, Route::Syscall, Route::Inline, Route::Unpatchable];
        let (memory, sign) = (Memory::Anonymous, Sign::Reported);
        Self { name, what, routes, memory, sign, is_ucxs: true, forks: false, since: (0, 0), act }
    }

    pub(crate) const fn by(self, routes: &'static [Route]) -> Self {
        Self { routes, ..self }
    }

    pub(crate) const fn by_libc(self) -> Self {
        self.by(&[Route::Libc])
    }

    pub(crate) const fn on(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    pub(crate) const fn sign(self, sign: Sign) -> Self {
        Self { sign, ..self }
    }

    pub(crate) const fn unknown_to_ucx(self) -> Self {
        Self { is_ucxs: false, ..self }
    }

    pub(crate) const fn after_a_fork(self) -> Self {
        Self { forks: true, ..self }
    }

    pub(crate) const fn since(self, major: u32, minor: u32) -> Self {
        Self { since: (major, minor), ..self }
    }

    /// What the promise comes to on a given kernel. `Stale` is a known gap.
    pub(crate) fn expected(&self, route: Route, set: &MonitorSet, linux: Linux) -> Outcome {
        let hooked = set.has_hooks() && route.is_heard_by_hooks()
            || set.needs_ucx() && route == Route::Libc && self.is_ucxs;
        // Whether userfaultfd cannot count on hooks to report the reuse of an address.
        let is_sole =
            !set.has_hooks() || set.is_strict() || set.is_default() && route == Route::Unpatchable;
        let oldest = match is_sole {
            false => (0, 0),
            true if set.is_default() => (5, 19),
            true => (5, 15),
        };
        // In shared memory, a second mapping shows the discards that the hooks do not hear.
        let is_shown = route == Route::Uring && self.memory == Memory::Shmem;
        let is_left_to_hooks = set.is_default() && set.has_hooks() && (hooked || is_shown);
        let watched = set.has_userfaultfd()
            && self.memory.has_userfaultfd(linux)
            && linux >= oldest
            && !is_left_to_hooks;
        let is_cached = if set.is_strict() {
            watched && matches!(self.memory, Memory::Anonymous | Memory::Hugetlb)
        } else if set.is_default() {
            is_left_to_hooks || watched
        } else {
            set.has_hooks() || watched || set.needs_ucx() || set.name == "manual"
        };
        let is_noticed = match self.sign {
            _ if self.forks && linux < (5, 12) => true,
            Sign::Reported => hooked || watched || is_left_to_hooks,
            Sign::ReportedLate => hooked || watched && is_sole,
            Sign::Replaced => hooked || watched && (set.is_default() || set.is_strict()),
            Sign::CallOnly => hooked,
            Sign::Invisible => set.is_default(),
            Sign::NotNeeded => true,
            Sign::NotNeededSince(since) => hooked || linux >= since,
        };
        match (is_cached, is_noticed) {
            _ if linux < self.since => Outcome::NotApplicable,
            (false, _) => Outcome::Uncached,
            (true, true) => Outcome::Fresh,
            (true, false) => Outcome::Stale,
        }
    }
}
