//! Finding the code that needs hooks (`text`), and putting them in (`apply`).

mod apply;
mod failure;
pub(crate) mod text;

pub(crate) use apply::apply;
pub(crate) use failure::{Failure, is_shortage};
