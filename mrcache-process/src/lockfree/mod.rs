//! Protocols in which the side on the event path never waits.

pub(crate) mod bell;
pub(crate) mod listeners;
pub(crate) mod readers;
