#![doc = include_str!("../README.md")]

mod bell;
mod chain;
mod changes;
mod device;
mod dispatch;
mod event;
mod fork;
mod heap;
mod inline;
mod kernel;
pub mod manual;
mod maps;
mod monitor;
mod panic;
mod range;
mod readers;
mod registry;
mod resident;
mod ring;
mod shared;
mod subscription;
mod sync;
mod thread;
mod unforked;
mod unmapping;

pub use device::{Allocation, DeviceMonitor, DmaBuf, MemoryKind};
pub use dispatch::wait_for_delivery;
pub use event::{Cause, Event};
pub use inline::{InlineSubscriber, notify};
pub use monitor::{Monitor, Refusal, Role, Unwatchable};
pub use range::{AddrRange, page_size};
pub use subscription::{Subscription, subscribe, subscribe_inline};

/// Shared by this workspace's crates, which are released in step. Not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::bell::Bell;
    pub use crate::changes::{discards, segment_at};
    pub use crate::fork::{
        PerProcess, Turns, arm_fork_detection, event_readers, generation, hold_hits, is_generation,
        is_generation_at_rest, let_reader_finish, outwait_forks,
    };
    pub use crate::kernel::{keeping_errno, kernel_version, nap, read_file};
    pub use crate::maps::{Mapping, for_each_mapping, parse_line, parse_mappings};
    pub use crate::panic::panic_message;
    pub use crate::readers::{Grace, Readers};
    pub use crate::registry::{Registered, registered_monitors};
    pub use crate::resident::keep_library_loaded;
    pub use crate::sync::{fence_after_rmw, wait_until};
    pub use crate::thread::{Thread, this_thread};
    pub use crate::unforked::{at_exit, without_forks};
    pub use crate::unmapping::{before_munmap, on_munmap};
    pub use inventory;

    /// Allocations that can fail.
    pub mod heap {
        pub use crate::heap::*;
        pub use crate::shared::Shared;
    }
}
