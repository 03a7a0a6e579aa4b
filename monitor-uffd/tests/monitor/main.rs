//! The monitor against the real kernel, with no cache. Each test has a process of its own.

mod events;
mod lifetime;
mod memory;
mod races;
mod recorder;
mod refusals;
#[path = "../../../testkit/src/seccomp.rs"]
#[allow(dead_code)]
mod seccomp;
mod side_effects;
