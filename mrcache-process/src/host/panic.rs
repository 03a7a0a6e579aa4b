//! Reading a panic that has been caught.

use std::any::Any;

/// The message of a caught panic, if it had one.
pub fn panic_message(payload: &(dyn Any + Send)) -> Option<&str> {
    payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied())
}
