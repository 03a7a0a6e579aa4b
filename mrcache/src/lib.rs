#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

// The layers, from the top down. Each uses only those below it.
mod api;

mod engine;

mod policy;

mod index;

mod record;

mod config;

mod registrar;

mod base;
mod terms;

#[doc(hidden)]
pub use api::Attempt;
pub use api::{
    Acquiring, Buffer, Cache, Handle, Owned, Pool, Refused, Spare, classify, reclaim_freed,
};
pub use config::{Config, Setting, Source};
pub use engine::AcquireOptions;
pub use monitor_core::{AddrRange, DmaBuf, MemoryKind};
pub use mrcache_process::lock_limit;
pub use mrcache_watch::{Location, available_monitors};
pub use registrar::{Capabilities, Registrar, RegistrarError, Request};
pub use terms::{Access, Counters, Error, ErrorKind, Uncached, UncachedReason};

/// Events, subscribers and the traits of a monitor.
pub use monitor_core as monitor;
