#![doc = include_str!("../README.md")]

#[deny(unsafe_code)]
mod driver;
#[deny(unsafe_code)]
mod mapping;
mod sys;

use monitor_core::Monitor;
use monitor_gpu::{GpuMonitor, Search};

/// The `cuda` monitor.
pub static MONITOR: &dyn Monitor = &CUDA;

static CUDA: GpuMonitor<sys::Cuda> = GpuMonitor::new(&SEARCH);
static SEARCH: Search<sys::Cuda> = Search::new();
