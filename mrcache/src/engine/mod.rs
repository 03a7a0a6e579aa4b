//! What a cache does: hits, misses, releases, and all that waits or calls a registrar.

mod background;
mod backoff;
mod device;
mod hit;
mod host;
mod instance;
mod jobs;
mod mapping_count;
mod miss;
mod neighbours;
mod options;
mod pool;
mod process;
mod release;
mod retry;
mod shared;
mod store;
mod tasks;
mod workers;

pub(crate) use host::join_host;
pub(crate) use instance::Instance;
pub(crate) use jobs::Outcome;
pub(crate) use neighbours::reclaim_everywhere;
pub use options::AcquireOptions;
pub(crate) use pool::deregister_pool;
pub(crate) use release::{canonical, is_inherited, release, retire_and_release, revoke};
