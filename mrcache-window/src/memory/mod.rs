//! One rank's own memory: mapping it, registering it, and keeping it from a forked child.

pub(crate) mod exposed;
pub(crate) mod mapping;
pub(crate) mod unforked;
