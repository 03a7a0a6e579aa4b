//! Living through `fork`: noticing one, and sharing state in ways that a child can rely on.

mod freed;
mod gate;
mod generation;
pub(crate) mod handlers;
mod page;
pub(crate) mod pass;
mod per_process;
mod published;
mod turns;

pub use freed::Freed;
pub use generation::{
    Doubt, generation, hold_hits, is_generation, is_generation_at_rest, is_in_doubt,
    let_reader_finish,
};
pub use handlers::{arm_fork_detection, without_forks};
pub use page::event_readers;
pub use per_process::PerProcess;
pub use published::{Published, outwait_forks};
pub use turns::Turns;
