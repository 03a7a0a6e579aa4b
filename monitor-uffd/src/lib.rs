#![doc = include_str!("../README.md")]

mod crowding;
mod descriptor;
mod discards;
mod mappings;
mod monitor;
mod reader;
mod settle;
mod sys;
mod unwatch;

/// The `uffd` monitor.
pub static MONITOR: &dyn monitor_core::Monitor = &monitor::Uffd;
