//! Who has subscribed to which range, and how an event reaches them.
//!
//! [`subscription`] puts a [`member`] into a [`list`]. [`notify`] searches the list's [`intervals`],
//! calls the inline subscribers, and puts the event into the [`queue`] of the [`dispatch`] thread.

pub(crate) mod dispatch;
pub(crate) mod inline;
mod intervals;
mod list;
mod member;
pub(crate) mod notify;
mod queue;
pub(crate) mod subscription;
