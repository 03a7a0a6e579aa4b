#![doc = include_str!("../README.md")]

mod libfabric;
mod library;
mod patchers;
mod ucx;

pub use libfabric::feed_libfabric;
pub use patchers::{Patcher, PatcherKind, patchers};
pub use ucx::feed_ucx;

use monitor_core::Refusal;
use monitor_core::internal::heap;

fn not_subscribed(error: std::io::Error) -> Refusal {
    Refusal::new(heap::text(format_args!("cannot subscribe to events: {}", heap::shown(&error))))
}
