//! The half of a cache that is under its lock: what is kept, what it costs, what goes next, and
//! what is waiting for the registrar. Nothing here waits or uses the heap. The calls to a
//! registrar are handed out as tokens, to be made once the lock has been let go.

mod backlog;
mod budget;
mod calls;
mod ghosts;
mod keeper;
mod ledger;
mod merge;
mod part;
mod profile;
mod queue;
mod record;
mod replacement;

pub(crate) use budget::{Aim, Limits, Need};
pub(crate) use calls::{Backend, Chore, Draft, Registered};
pub(crate) use ledger::{Books, Obstacle, Terms};
pub(crate) use merge::{Plan, Wish};
pub(crate) use part::Part;
pub(crate) use profile::Profile;
pub(crate) use record::home_of;
