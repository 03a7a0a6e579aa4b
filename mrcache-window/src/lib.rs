#![doc = include_str!("../README.md")]

mod agree;
mod directory;
mod dynamic;
mod error;
mod exposed;
mod fixed;
mod group;
mod mapping;
#[cfg(feature = "mpi")]
mod mpi;
mod process_read;
mod remote;
mod table;
mod thread_group;
mod unforked;
#[cfg(feature = "verbs")]
mod verbs;
mod windows;

pub use agree::agree;
pub use dynamic::DynamicWindow;
pub use error::{Error, ErrorKind};
pub use fixed::FixedWindow;
pub use group::Group;
#[cfg(feature = "mpi")]
pub use mpi::MpiGroup;
pub use process_read::ProcessRead;
pub use remote::{Remote, RemoteRead};
pub use thread_group::ThreadGroup;
#[cfg(feature = "verbs")]
pub use verbs::VerbsRead;
pub use windows::Windows;
