#![doc = include_str!("../README.md")]

mod binding;
mod driver;
mod exit;
mod library;
mod loads;
mod monitor;
mod watched;

pub use driver::{Driver, State, adopt_dma_buf};
pub use library::Library;
pub use monitor::GpuMonitor;
