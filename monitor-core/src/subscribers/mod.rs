//! Who has subscribed to which range, and how an event reaches them.

mod chain;
pub(crate) mod dispatch;
mod index;
pub(crate) mod inline;
mod intervals;
mod member;
pub(crate) mod notify;
mod pause;
mod ring;
mod roster;
pub(crate) mod subscription;
