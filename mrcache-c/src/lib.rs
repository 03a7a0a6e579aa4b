#![doc = include_str!("../README.md")]
#![allow(non_camel_case_types, reason = "the names are those of the header")]
#![allow(clippy::missing_safety_doc, reason = "the header's rules bind every function")]

// The header lists things in this order.
pub mod version;

pub mod boundary;

pub mod strerror;

pub mod location;

pub mod registrar;

pub mod cache;

pub mod allocator;

pub mod events;

pub mod log;

pub mod verbs;

pub mod window;

pub mod peers;
