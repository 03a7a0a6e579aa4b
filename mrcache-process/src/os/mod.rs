//! Thin layers over the kernel and the allocator, which never abort the process.

pub(crate) mod caller;
pub(crate) mod changes;
pub(crate) mod descriptors;
pub(crate) mod environment;
pub mod heap;
pub(crate) mod hmm;
pub(crate) mod kernel;
pub(crate) mod limits;
pub(crate) mod lines;
pub(crate) mod maps;
pub(crate) mod pages;
pub(crate) mod query;
