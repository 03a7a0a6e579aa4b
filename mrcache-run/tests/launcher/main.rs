//! The installed launcher, with real peers. The tests that need RDMA are ignored outside the guest.
#![cfg(all(target_arch = "x86_64", target_env = "gnu"))]

mod command;
mod feeding;
mod guest;
mod hosts;
mod open_mpi;
mod report;
mod rig;
