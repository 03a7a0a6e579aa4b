//! A peer's shared library.

use libloading::os::unix as dl;
use monitor_core::Refusal;

/// A library that stays loaded for good, so that its functions can be kept.
pub(crate) struct Peer(dl::Library);

impl Peer {
    /// The copy that the process has, or else the one on the search path.
    pub(crate) fn load(soname: &str) -> Result<Self, Refusal> {
        // SAFETY: the peers' constructors are fit to run on any thread.
        let library =
            unsafe { dl::Library::open(Some(soname), dl::RTLD_LAZY | libc::RTLD_NODELETE) };
        library.map(Self).map_err(|error| Refusal::new(format!("cannot load {soname}: {error}")))
    }

    /// A function of this library or of one that it depends on.
    ///
    /// # Safety
    ///
    /// `F` is a function pointer of the right type.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, Refusal> {
        // SAFETY: the caller's promise.
        let symbol = unsafe { self.0.get::<F>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|error| Refusal::new(format!("too old: {error}")))
    }
}
