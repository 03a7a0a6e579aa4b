#![doc = include_str!("../README.md")]

#[deny(unsafe_code)]
mod driver;
mod hsa;
mod sys;

use monitor_core::Monitor;
use monitor_gpu::{GpuMonitor, Search};

/// The `hip` monitor.
pub static MONITOR: &dyn Monitor = &HIP;

static HIP: GpuMonitor<sys::Hip> = GpuMonitor::new(&SEARCH);
static SEARCH: Search<sys::Hip> = Search::new();
