//! What differs between vendors.

use crate::Sonames;
use monitor_core::{AddrRange, Allocation, DmaBuf, MemoryKind, Refusal, Unwatchable};
use mrcache_process::Library;
use std::ffi::c_int;
use std::path::Path;

/// How far a loaded driver has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The program has not initialised it, or has failed to.
    Idle,
    /// It answers questions about pointers.
    Running,
    /// It found no device.
    NoDevice,
    /// It has shut down, and its allocations have gone with it.
    ShutDown,
    /// It answered with this code.
    Failed(c_int),
}

/// A vendor's table of functions. None of its methods may initialise the driver.
pub trait Driver: Sized + Send + Sync + 'static {
    /// The monitor's name.
    const NAME: &'static str;
    /// The kind of its devices' memory.
    const KIND: MemoryKind;
    /// How the library's file name starts.
    const FILE_PREFIX: &'static str;
    /// The names under which the library is installed.
    const SONAMES: Sonames;
    /// A machine with a device has one of these files. The usual one comes first.
    const DEVICE_FILES: &'static [&'static str];

    /// Whether this machine has such a device.
    fn has_device() -> bool {
        Self::DEVICE_FILES.iter().any(|file| Path::new(file).exists())
    }

    /// Fills the table, or says why this library will not do. Only the refusal for
    /// [`NoMemory`](mrcache_process::heap::NoMemory) has it tried again.
    fn bind(library: Library) -> Result<Self, Refusal>;

    /// The driver's state. Cheap.
    fn state(&self) -> State;

    /// Called when the driver is first seen running, perhaps by several threads.
    fn on_running(&self) {}

    /// The allocation, or the one mapping, that contains `addr`. Called only on a running driver.
    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal>;

    /// The ID of the allocation that contains `addr`; `None` if there is none, or on any error.
    /// Called on a driver that has run, and may since have shut down.
    fn buffer_id(&self, addr: usize) -> Option<u64>;

    /// The bytes and the ID of the mapping that contains `addr`, as `classify` gives them.
    /// It is for memory that [`is_mapped`](Allocation::is_mapped) what `buffer_id` is for the rest.
    fn mapping(&self, addr: usize) -> Option<(AddrRange, u64)>;

    /// The addresses within which mappings may be registered together with the one at `addr`.
    fn reservation(&self, _addr: usize) -> AddrRange {
        AddrRange::ALL
    }

    /// Makes synchronous copies to an allocation or a mapping finish before they return.
    /// Called only on a running driver, on every miss.
    fn order_copies(&self, allocation: &Allocation) -> Result<(), Refusal>;

    /// Says whether the ID of an allocation that is not mapped vouches for its pages.
    /// Called only on a running driver, and as a rule once for an allocation that it accepts.
    fn vouch(&self, allocation: &Allocation) -> Result<(), Unwatchable>;

    /// Why a peer-memory module cannot pin the memory at `addr`, if the driver says so.
    fn obstacle(&self, _addr: usize) -> Option<&'static str> {
        None
    }

    /// Exports `range`, which starts inside `allocation`. Called only on a running driver.
    fn export(&self, allocation: &Allocation, range: AddrRange) -> Result<DmaBuf, Refusal>;
}
