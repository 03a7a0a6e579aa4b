#![doc = include_str!("../README.md")]
#![allow(non_camel_case_types, reason = "the names are those of the header")]
#![allow(clippy::missing_safety_doc, reason = "the header's rules bind every function")]

// The header lists things in this order.
pub mod version;

pub mod codes;

pub mod error;

pub mod location;

pub mod callbacks;

pub mod cache;

pub mod handle;

pub mod counters;

pub mod events;

pub mod log;

pub mod verbs;

pub mod window;

pub mod peers;

mod args;
mod details;
mod registrar;
mod reserve;
mod text;
mod thread_key;
