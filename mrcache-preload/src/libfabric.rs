//! Giving each copy of libfabric's caches our monitors, or else the safest of its own.

use crate::object::Loaded;
use crate::{are_monitors_off, refusal};
use monitor_core::Refusal;
use mrcache::Config;
use mrcache_peers::loaded::{Libfabric, feed_libfabric_copy, refuse_if_monitor_is_chosen};
use mrcache_report::{self as report, State, Status};
use std::ffi::CStr;
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The libfabric, if any, for which we have chosen one of its own monitors.
static ON_OWN_MONITOR: AtomicUsize = AtomicUsize::new(0);

/// Feeds a copy that is about to pick its monitor. If that fails, it returns the one to pick.
pub(crate) fn choose_monitor(copy: Loaded) -> Option<&'static CStr> {
    if is_left_to_the_user() {
        return None;
    }
    let why = feed(copy).err()?;
    // The providers of these devices open no domain without a monitor.
    let needs_monitor = has_omni_path() || has_driver("efa");
    let (monitor, state, outcome) = if has_userfaultfd() && (needs_monitor || !are_monitors_off()) {
        (Some(c"userfaultfd"), State::NotFed, "it is set to use its own userfaultfd monitor")
    } else if needs_monitor {
        (None, State::NotFed, "it keeps its own monitor")
    } else {
        (Some(c"disabled"), State::Off, "it is set to cache nothing")
    };
    note(copy, Status::new(state, format_args!("{why}, so {outcome}")));
    if monitor.is_some() && copy.exported(c"fi_open").is_some() {
        ON_OWN_MONITOR.store(copy.base, Relaxed);
    }
    monitor
}

/// Feeds a libfabric that may have picked its monitor already. Returns whether we made it pick one
/// of its own.
pub(crate) fn feed_late(copy: Loaded) -> bool {
    let is_on_own_monitor = ON_OWN_MONITOR.load(Relaxed) == copy.base;
    if !is_on_own_monitor
        && !is_left_to_the_user()
        && let Err(why) = feed(copy)
    {
        note(copy, Status::new(State::NotFed, format_args!("{why}, so it keeps its own monitor")));
    }
    is_on_own_monitor
}

/// `MRCACHE_MONITORS=none` overrules `FI_MR_CACHE_MONITOR`.
fn is_left_to_the_user() -> bool {
    !are_monitors_off() && refuse_if_monitor_is_chosen().is_err()
}

fn feed(copy: Loaded) -> Result<(), Refusal> {
    if are_monitors_off() && std::env::var_os("FI_MR_CACHE_MONITOR").is_some() {
        return Err(Refusal::new("MRCACHE_MONITORS is none"));
    }
    if has_omni_path() && !are_monitors_off() {
        return Err(Refusal::new("Omni-Path's provider does not ask before every hit"));
    }
    let libfabric = if copy.exported(c"fi_open").is_some() {
        Libfabric::library(copy.library)?
    } else {
        let name = c"ofi_monitor_import";
        let import = copy.exported(name).or_else(|| copy.private(name));
        let import = import.ok_or(Refusal::new("it is stripped of symbols, or older than 1.13"))?;
        // SAFETY: the function is libfabric's, and its library stays loaded.
        unsafe { Libfabric::provider(import) }
    };
    feed_libfabric_copy(libfabric, copy.file_name(), || {
        Config::from_env().map_err(refusal)?.start_watcher().map_err(refusal)
    })
}

fn note(copy: Loaded, status: Status) {
    report::note_peer("libfabric", copy.file_name(), move || status.clone());
}

fn has_omni_path() -> bool {
    has_driver("hfi1")
}

/// Whether an RDMA device of this machine has that driver.
fn has_driver(name: &str) -> bool {
    let mut devices = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    devices
        .any(|it| fs::read_link(it.path().join("device/driver")).is_ok_and(|it| it.ends_with(name)))
}

fn has_userfaultfd() -> bool {
    const USER_MODE_ONLY: libc::c_int = 1;
    [0, USER_MODE_ONLY].into_iter().any(|flags| {
        // SAFETY: the call only makes a descriptor, which is ours to close.
        unsafe {
            let descriptor = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | flags);
            descriptor >= 0 && libc::close(descriptor as libc::c_int) == 0
        }
    })
}
