//! Who has subscribed to which range, and how an event reaches them.

pub(crate) mod chain;
pub(crate) mod dispatch;
pub(crate) mod inline;
pub(crate) mod ring;
pub(crate) mod subscription;
