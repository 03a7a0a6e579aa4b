//! What the lock-free protocols stand on: atomics, barriers, and memory that is never
//! unmapped. The model checker supplies its own copy of all but the links and the lists.

pub(crate) mod arena;
pub(crate) mod barrier;
pub(crate) mod kept;
pub(crate) mod key;
pub(crate) mod link;
pub(crate) mod list;
pub(crate) mod sync;
pub(crate) mod time;
