#![doc = include_str!("../README.md")]

mod event;
mod fork;
mod host;
mod lockfree;
pub mod manual;
mod monitor;
mod os;
mod range;
mod subscribers;
mod sync;

pub use event::{Cause, Event};
pub use monitor::blind_spot::{BlindSpot, Unheard};
pub use monitor::device::{Allocation, DeviceMonitor, DmaBuf, MemoryKind};
pub use monitor::known::{Backing, KnownMappings};
pub use monitor::refusal::{Refusal, Unwatchable};
pub use monitor::source::{Monitor, Role};
pub use range::{AddrRange, page_size};
pub use subscribers::dispatch::wait_for_delivery;
pub use subscribers::inline::InlineSubscriber;
pub use subscribers::notify::notify;
pub use subscribers::subscription::{Subscription, subscribe, subscribe_inline};

/// What the built-in monitors use besides [`notify`], for any monitor that works as they do.
pub mod support {
    pub use crate::fork::{Doubt, hold_hits};
    pub use crate::host::thread::spawn_thread;
    pub use crate::monitor::rings::make_harmless_ring;
    pub use crate::monitor::unmapping::{before_munmap, on_munmap};
    pub use crate::os::changes::{discards, segment_at};
    pub use crate::subscribers::notify::before_discard;
}

/// Shared by this workspace's crates, which are released in step. Not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::__step as step;
    pub use crate::fork::{
        Freed, PerProcess, Published, Turns, arm_fork_detection, event_readers, generation,
        is_generation, is_generation_at_rest, is_in_doubt, let_reader_finish, outwait_forks,
        without_forks,
    };
    pub use crate::host::arena::{is_arena_unwanted, offer_to_refuse_arenas};
    pub use crate::host::caller::this_thread;
    pub use crate::host::library::Library;
    pub use crate::host::panic::panic_message;
    pub use crate::host::resident::{at_exit, keep_library_loaded};
    pub use crate::host::stack::with_stack_room;
    pub use crate::host::thread::Thread;
    pub use crate::lockfree::bell::Bell;
    pub use crate::lockfree::readers::{Grace, Readers};
    pub use crate::monitor::registry::{Registered, registered_monitors};
    pub use crate::monitor::rings::{has_advising_ring, is_making_harmless_ring};
    pub use crate::os::descriptors::{for_each_descriptor, status_of};
    pub use crate::os::heap;
    pub use crate::os::hmm::{may_use_hmm, note_hmm};
    pub use crate::os::kernel::{
        keeping_errno, kernel_version, mprotect_moves_pinned_pages, nap, read_file,
    };
    pub use crate::os::lines::{for_each_line, size_in_file};
    pub use crate::os::maps::{Mapping, for_each_mapping, parse_line};
    pub use crate::os::query::{for_each_mapping_of, query_mapping};
    pub use crate::subscribers::dispatch::is_inside_subscriber;
    pub use crate::subscribers::notify::on_event_path;
    pub use crate::sync::fence_after_rmw;
    pub use inventory;
}
