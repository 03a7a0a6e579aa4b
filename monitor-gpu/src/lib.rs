#![doc = include_str!("../README.md")]

mod binding;
mod driver;
mod exit;
mod library;
mod loads;
#[deny(unsafe_code)]
mod mappings;
#[deny(unsafe_code)]
mod monitor;
#[deny(unsafe_code)]
mod watched;

pub use driver::{Driver, State, adopt_dma_buf};
pub use library::{loaded, required};
pub use mappings::combine;
pub use monitor::GpuMonitor;
