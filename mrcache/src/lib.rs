#![doc = include_str!("../README.md")]

mod access;
mod backend;
mod background;
mod barrier;
mod cache;
mod choice;
mod config;
mod counters;
mod details;
mod diagnose;
mod entry;
mod environment;
mod error;
mod evict;
mod handle;
mod hold;
mod index;
mod instance;
mod ledger;
mod limits;
mod list;
mod location;
mod merge;
mod miss;
mod monitors;
mod nesting;
mod pool;
mod process;
mod quantity;
mod reclaim;
mod registrar;
mod seats;
mod store;
mod sync;
mod table;

mod uncached;

pub use access::Access;
#[doc(hidden)]
pub use cache::Attempt;
pub use cache::{AcquireOptions, Cache};
pub use config::{Config, Setting, Source};
pub use counters::Counters;
pub use error::{Error, ErrorKind};
pub use handle::Handle;
pub use limits::lock_limit;
pub use location::{Location, classify};
pub use monitor_core::{AddrRange, DmaBuf, MemoryKind};
pub use monitors::available_monitors;
pub use registrar::{Registrar, RegistrarError, Request};
pub use uncached::{Uncached, UncachedReason};

/// Events, subscribers and the traits of a monitor.
pub use monitor_core as monitor;
