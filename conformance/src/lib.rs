//! The scenarios that every monitor and registrar runs, and the judges of their pins.

mod judge;
mod uring;
mod verbs;

pub use judge::{Judge, is_fresh, sees_new_bytes};
pub use uring::UringJudge;
pub use verbs::VerbsJudge;
