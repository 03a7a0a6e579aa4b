//! The monitor against the real kernel, alone and under a cache with real pins.
//! Each test has a process of its own.

mod cached;
mod degrading;
mod events;
mod lifetime;
mod memory;
mod no_memory;
mod pins;
mod races;
mod recorder;
mod refusals;
mod side_effects;
mod unwatch;
