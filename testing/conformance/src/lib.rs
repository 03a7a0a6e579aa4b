//! The scenarios that every monitor and registrar runs, and the judges of their pins.
//!
//! A scenario is an entry in one of the tables in `ways`. A registrar joins by implementing
//! [`Judge`] and being listed in [`BACKENDS`]; a monitor, by being listed in [`MONITOR_SETS`].

mod allocator;
mod cell;
mod child;
mod coverage;
mod judge;
mod library;
mod monitor_set;
mod outcome;
mod route;
mod scenario;
mod soak;
mod span;
mod subject;
mod trial;
mod uring;
mod verbs;
mod way;
mod ways;

pub use allocator::{ALLOCATORS, Allocator};
pub use cell::{Cell, Finding, run_cells};
pub use coverage::coverage_table;
pub use judge::{Judge, is_fresh, sees_new_bytes};
pub use monitor_set::{MONITOR_SETS, MonitorSet};
pub use outcome::Outcome;
pub use scenario::Scenario;
pub use soak::{LOADS, Length, Load, Soak};
pub use subject::{BACKENDS, Backend};
pub use uring::UringJudge;
pub use verbs::VerbsJudge;
