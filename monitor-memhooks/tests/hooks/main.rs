//! The hooks, from outside. `cargo xtask platforms` runs this program on every platform.

#![cfg(target_env = "gnu")]
#![expect(clippy::undocumented_unsafe_blocks, reason = "C calls on the tests' own mappings")]

mod cache;
mod events;
mod forks;
mod harmless;
mod install;
mod libraries;
mod no_memory;
mod patchers;
mod recorder;
mod refusals;
mod routes;

use monitor_core::{AddrRange, Role, Unwatchable};
use monitor_memhooks::MONITOR;

/// Runs `body` in a process of its own, with the hooks installed.
fn hooked(body: impl FnOnce()) {
    testkit::isolated(|| {
        MONITOR.start().unwrap();
        body();
    });
}

/// What a cache does on a miss.
fn miss() -> Result<(), Unwatchable> {
    MONITOR.watch(AddrRange::saturating(1 << 20, 1), Role::Sole)
}

fn range_of(pages: &testkit::Pages) -> AddrRange {
    AddrRange::saturating(pages.addr, pages.len)
}
