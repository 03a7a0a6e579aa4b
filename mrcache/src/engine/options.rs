//! The options of one request.

use monitor_core::MemoryKind;

/// How one request departs from the usual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct AcquireOptions {
    pub(super) uncached: bool,
    pub(super) kind: Option<MemoryKind>,
}

impl AcquireOptions {
    /// A cached request, for memory of whatever kind it turns out to be.
    pub const fn new() -> Self {
        Self { uncached: false, kind: None }
    }

    /// Registers exactly the given bytes, for this request alone: for a key that goes to a peer
    /// who must see no more. Dropping the last handle deregisters at once, and
    /// [`Handle::revoke`](crate::Handle::revoke) also says whether that worked.
    pub const fn uncached(self) -> Self {
        Self { uncached: true, ..self }
    }

    /// States the kind of memory. Host memory is taken on trust, which spares a miss its calls
    /// to the GPU drivers. For a device kind, an error says what is missing.
    pub const fn kind(self, kind: MemoryKind) -> Self {
        Self { kind: Some(kind), ..self }
    }
}
