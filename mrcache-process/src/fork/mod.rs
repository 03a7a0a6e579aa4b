//! Living through `fork`: noticing one, and sharing state in ways that a child can rely on.

mod freed;
pub mod gate;
mod generation;
mod handlers;
mod per_process;
mod published;
mod turns;

pub use freed::Freed;
pub use gate::without_forks;
pub use generation::{
    Doubt, arm_fork_detection, event_readers, generation, hold_hits, is_generation,
    is_generation_at_rest, is_in_doubt, let_reader_finish,
};
pub use per_process::PerProcess;
pub use published::{Published, outwait_forks};
pub use turns::Turns;
