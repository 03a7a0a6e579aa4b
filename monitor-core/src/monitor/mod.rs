//! What a monitor implements, and what monitors tell each other.

pub(crate) mod blind_spot;
pub(crate) mod device;
pub(crate) mod known;
pub(crate) mod refusal;
pub(crate) mod registry;
pub(crate) mod source;
pub(crate) mod unmapping;
