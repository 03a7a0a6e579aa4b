//! The choices of monitors that every scenario runs under.

/// A value of the cache's options, and what the process may run.
#[derive(Debug, PartialEq, Eq)]
pub struct MonitorSet {
    /// Its name in filters and in the grid.
    pub name: &'static str,
    /// The options.
    pub options: &'static str,
    hooks: bool,
    uffd: bool,
}

impl MonitorSet {
    const fn new(name: &'static str, options: &'static str, hooks: bool, uffd: bool) -> Self {
        Self { name, options, hooks, uffd }
    }

    /// Whether anything but the program reports changes.
    pub fn watches(&self) -> bool {
        self.hooks || self.uffd || self.needs_ucx()
    }

    /// Whether UCX has to be loaded first.
    pub fn needs_ucx(&self) -> bool {
        self.name.ends_with("ucx")
    }

    /// Whether the cache chooses the monitors itself.
    pub(crate) fn is_default(&self) -> bool {
        self.options.is_empty()
    }

    pub(crate) fn has_hooks(&self) -> bool {
        self.hooks
    }

    pub(crate) fn has_userfaultfd(&self) -> bool {
        self.uffd
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.name == "strict"
    }

    /// Takes from this process the monitors that the default must do without, as a container would.
    pub(crate) fn restrict(&self) {
        if self.is_default() && !self.uffd {
            testkit::deny(libc::SYS_userfaultfd, libc::EPERM);
        }
        if self.is_default() && !self.hooks {
            testkit::deny_with_bits(libc::SYS_mprotect, 2, libc::PROT_EXEC as u32, libc::EPERM);
        }
    }
}

/// `manual`, with nothing reported, is the control: every change must be stale under it.
pub const MONITOR_SETS: &[MonitorSet] = &[
    MonitorSet::new("default", "", true, true),
    MonitorSet::new("no-uffd", "", true, false),
    MonitorSet::new("no-hooks", "", false, true),
    MonitorSet::new("no-hooks+ucx", "", false, true),
    MonitorSet::new("memhooks", "monitors=memhooks", true, false),
    MonitorSet::new("uffd", "monitors=uffd", false, true),
    MonitorSet::new("memhooks+uffd", "monitors=memhooks+uffd", true, true),
    MonitorSet::new("strict", "strict=on", true, true),
    MonitorSet::new("ucx", "monitors=ucx", false, false),
    MonitorSet::new("none", "monitors=none", false, false),
    MonitorSet::new("manual", "monitors=manual", false, false),
];
