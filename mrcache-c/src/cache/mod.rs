//! The cache, its handles and its counters.

// The header lists things in this order.
pub mod lifecycle;

pub mod options;

pub mod acquire;

pub mod handle;

pub mod requests;

pub mod pool;

pub mod background;

pub mod counters;

mod hit;
