#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

// The layers, from the top down. Each uses only those below it.
mod api;

mod engine;

mod books;

mod index;

// It is public for the crates that feed and replace peers, and is no stable interface.
#[doc(hidden)]
pub mod report;

mod config;

mod registrar;

mod watch;

mod base;
mod limits;
mod terms;

#[doc(hidden)]
pub use api::Attempt;
pub use api::{Cache, Handle, Owned, Refused, reclaim_freed};
pub use config::{Config, Setting, Source};
pub use engine::AcquireOptions;
pub use limits::lock_limit;
pub use monitor_core::{AddrRange, DmaBuf, MemoryKind};
pub use registrar::{Capabilities, Registrar, RegistrarError, Request};
pub use terms::{Access, Counters, Error, ErrorKind, Uncached, UncachedReason};
pub use watch::{Location, available_monitors, classify};

/// Events, subscribers and the traits of a monitor.
pub use monitor_core as monitor;
