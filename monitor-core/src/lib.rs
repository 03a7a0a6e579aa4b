#![doc = include_str!("../README.md")]

mod event;
pub mod manual;
mod monitor;
mod subscribers;

pub use event::{Cause, Event};
pub use monitor::blind_spot::{BlindSpot, Unheard};
pub use monitor::device::{Allocation, DeviceMonitor, DmaBuf, MemoryKind};
pub use monitor::known::{Backing, KnownMappings};
pub use monitor::refusal::{Refusal, Unwatchable};
pub use monitor::registry::registered_monitors;
pub use monitor::source::{Monitor, Role};
pub use monitor_range::{AddrRange, page_size};
pub use subscribers::dispatch::wait_for_delivery;
pub use subscribers::inline::InlineSubscriber;
pub use subscribers::notify::notify;
pub use subscribers::subscription::{Subscription, subscribe, subscribe_inline};

// `register_monitor!` expands to these.
#[doc(hidden)]
pub use {inventory, monitor::registry::Registered};

/// What a monitor needs besides [`notify`] to keep the promises of the [`Monitor`] trait.
///
/// The built-in monitors also use `mrcache-process`, for plumbing such as reading the list of mappings.
/// That crate is not stable, and nothing in the traits calls for it.
pub mod support {
    pub use crate::monitor::unmapping::{before_munmap, on_munmap};
    pub use crate::subscribers::notify::before_discard;
    #[doc(hidden)]
    pub use crate::subscribers::{dispatch::is_inside_subscriber, notify::on_event_path};
    pub use mrcache_process::{
        Doubt, discards, hold_hits, make_harmless_ring, segment_at, spawn_thread,
    };
}
