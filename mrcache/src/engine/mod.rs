//! What a cache does: hits, misses, releases, and all that waits or calls a registrar.

mod background;
mod commons;
mod hit;
mod host;
mod instance;
mod miss;
mod neighbours;
mod options;
mod placement;
mod process;
mod registry;
mod release;
mod relief;
mod shapes;
mod store;
mod work;

pub(crate) use host::join_host;
pub(crate) use instance::Instance;
pub(crate) use neighbours::reclaim_everywhere;
pub use options::AcquireOptions;
pub(crate) use options::Query;
pub(crate) use release::{is_inherited, release, revoke};
