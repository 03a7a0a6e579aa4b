#![doc = include_str!("../README.md")]

mod fork;
mod host;
mod lockfree;
mod os;
pub mod parallel;
pub mod sync;

pub use __step as step;
pub use fork::{
    Doubt, Freed, PerProcess, Published, Turns, arm_fork_detection, event_readers, generation,
    hold_hits, is_generation, is_generation_at_rest, is_in_doubt, let_reader_finish, outwait_forks,
    without_forks,
};
pub use host::cleanups::find_cleanup_list;
pub use host::jumps::{is_over, unless_jumped_out, without_signals};
pub use host::library::Library;
pub use host::loader_lock::{is_loader_busy, outwait_loader};
pub use host::panic::panic_message;
pub use host::resident::{at_exit, keep_library_loaded};
pub use host::rings::{has_advising_ring, is_making_harmless_ring, make_harmless_ring};
pub use host::stack::with_stack_room;
pub use host::thread::{Thread, spawn_thread, uncancellable};
pub use host::thread_key::ThreadKey;
pub use lockfree::bell::Bell;
pub use lockfree::listeners::Listeners;
pub use lockfree::readers::{Grace, Readers, Reading};
pub use os::caller::this_thread;
pub use os::changes::{discards, segment_at};
pub use os::descriptors::{copy_descriptors, for_each_descriptor, leave_descriptors, status_of};
pub use os::environment::{secure_variable, variable};
pub use os::heap;
pub use os::hmm::{may_use_hmm, note_hmm};
pub use os::kernel::{
    RawFile, fork_moves_pinned_pages, keeping_errno, kernel_version, mprotect_moves_pinned_pages,
    nap, read_file, read_words,
};
pub use os::limits::{lock_limit, mapping_limit, shared_limit};
pub use os::lines::{for_each_line, size_in_file};
pub use os::maps::{Mapping, count_mappings, for_each_mapping, parse_line};
pub use os::pages::Pages;
pub use os::query::{for_each_mapping_of, query_mapping};
pub use sync::{fence_after_rmw, lock, wait_at_most, wait_counted, wait_until};

/// The one gate that keeps the library out of other people's code during a `fork` or an `exit`.
pub mod gate {
    pub use crate::fork::handlers::{ForkStage, add_exit_handler, on_fork};
    pub use crate::fork::pass::{Pass, is_exiting, is_open};
    pub use crate::host::renewal::{renew_exit_handler, renew_handlers};
}
