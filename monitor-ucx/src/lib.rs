#![doc = include_str!("../README.md")]

mod changes;
mod entries;
mod monitor;
mod selftest;
mod sys;

/// The `ucx` monitor.
pub static MONITOR: &dyn monitor_core::Monitor = &monitor::Ucx;
