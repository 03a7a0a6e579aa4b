//! The monitor against the real kernel, with no cache. Each test has a process of its own.

mod events;
mod lifetime;
mod memory;
mod races;
mod recorder;
mod refusals;
mod side_effects;
mod unwatch;
