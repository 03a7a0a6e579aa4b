#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod catalog;
mod check;
mod choice;
mod devices;
mod error;
mod hosts;
mod location;
mod memory;
mod uncached;
mod watcher;

pub use catalog::{available_monitors, device_monitors};
pub use check::{Check, Verdict, Watch};
pub use choice::Choice;
pub use devices::Place;
pub use error::{Error, ErrorKind};
pub use location::{Location, Origin, classify};
pub use uncached::{Uncached, UncachedReason};
pub use watcher::Watcher;
