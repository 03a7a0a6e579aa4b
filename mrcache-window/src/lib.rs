#![doc = include_str!("../README.md")]

mod collective;
mod error;
mod memory;
mod readers;
mod remote;
mod table;
mod window;

pub use collective::agree::agree;
pub use collective::group::Group;
#[cfg(feature = "mpi")]
pub use collective::mpi::MpiGroup;
pub use collective::threads::ThreadGroup;
pub use error::{Error, ErrorKind};
pub use readers::process::ProcessRead;
#[cfg(feature = "verbs")]
pub use readers::verbs::VerbsRead;
pub use remote::{Remote, RemoteRead};
pub use window::dynamic::DynamicWindow;
pub use window::factory::Windows;
pub use window::fixed::FixedWindow;
