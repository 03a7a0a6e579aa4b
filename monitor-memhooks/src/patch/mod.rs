//! Finding the code that needs hooks (`text`), and putting them in (`apply`).

mod apply;
pub(crate) mod text;

pub(crate) use apply::{Failure, apply};
