#![doc = include_str!("../README.md")]

#[deny(unsafe_code)]
mod binding;
mod dma_buf;
#[deny(unsafe_code)]
mod driver;
mod library;
mod loads;
#[deny(unsafe_code)]
mod mappings;
#[deny(unsafe_code)]
mod monitor;
#[deny(unsafe_code)]
mod search;
#[deny(unsafe_code)]
mod watched;

pub use dma_buf::adopt_dma_buf;
pub use driver::{Driver, State};
pub use library::{Sonames, loaded, required};
pub use mappings::combine;
pub use monitor::GpuMonitor;
pub use search::Search;

/// A `Refusal` with a formatted text. Without memory it says just that.
#[macro_export]
macro_rules! refusal {
    ($($text:tt)*) => {
        ::monitor_core::Refusal::new(::mrcache_process::heap::text(format_args!($($text)*)))
    };
}
