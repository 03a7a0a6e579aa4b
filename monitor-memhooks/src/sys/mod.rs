//! Questions and requests to the kernel and the dynamic loader. None passes through the hooks.

pub(crate) mod file;
pub(crate) mod hardening;
pub(crate) mod kernel;
pub(crate) mod loader;
pub(crate) mod maps;
pub(crate) mod scratch;
pub(crate) mod wrappers;
