//! Memory that a device driver owns.

use super::refusal::{Refusal, Unwatchable};
use crate::AddrRange;
use std::fmt;
use std::os::fd::OwnedFd;

/// What a pointer points to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    #[default]
    Host,
    /// Host memory that a GPU driver has pinned. It is cached as host memory.
    PinnedHost,
    /// Memory of a CUDA device.
    Cuda,
    /// Memory of a HIP device.
    Hip,
    /// Memory that migrates between host and device. It cannot be registered.
    Managed,
}

impl MemoryKind {
    /// Whether the pages are in host memory and stay there.
    pub const fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::PinnedHost)
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
            Self::PinnedHost => "pinned host",
            Self::Cuda => "CUDA",
            Self::Hip => "HIP",
            Self::Managed => "managed",
        })
    }
}

/// One allocation, or a run of mappings that touch, as its driver describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// What kind of memory it is.
    pub kind: MemoryKind,
    /// The driver's ordinal of the device.
    pub device: u32,
    /// All of its bytes.
    pub range: AddrRange,
    /// Tells it from an earlier allocation at the same address.
    pub id: u64,
    /// Whether it is made of mappings (`cuMemMap`, `hipMemMap`), each of which can be replaced by
    /// itself. The `id` then stands for all of them.
    pub is_mapped: bool,
}

impl Allocation {
    /// Describes an allocation.
    pub const fn new(kind: MemoryKind, device: u32, range: AddrRange, id: u64) -> Self {
        Self { kind, device, range, id, is_mapped: false }
    }
}

/// Device memory exported as a dma-buf.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The descriptor. It may be closed once the memory is registered.
    pub fd: OwnedFd,
    /// Where the first byte of the requested range lies in the dma-buf.
    pub offset: u64,
}

impl DmaBuf {
    /// Wraps an exported descriptor.
    pub const fn new(fd: OwnedFd, offset: u64) -> Self {
        Self { fd, offset }
    }
}

/// The device side of a [`Monitor`](crate::Monitor). No method is called on the event path or
/// under a lock, and none may start a driver that the process has not started.
///
/// Under `monitors=auto` these are called without [`Monitor::start`](crate::Monitor::start).
pub trait DeviceMonitor: Sync {
    /// The kind of memory that this monitor's devices have.
    fn kind(&self) -> MemoryKind;

    /// Whether the process is using the driver. Asked on every miss, so it must be cheap.
    fn is_in_use(&self) -> bool;

    /// The allocation that contains `addr`, or `None` if the driver does not know the address.
    /// An error says what is missing, or what the driver answered.
    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal>;

    /// As [`classify`](Self::classify) for the start of `range`. Where one registration can span
    /// several of the driver's mappings, the answer stands for all those that `range` touches,
    /// and stops being current when any one of them goes.
    fn classify_range(&self, range: AddrRange) -> Result<Option<Allocation>, Refusal> {
        self.classify(range.start())
    }

    /// Arranges that the driver's synchronous copies into `range` have landed when they return,
    /// so that a NIC does not read the old bytes. An error fails the request. Called before every
    /// registration of device memory, cached or not.
    fn order_copies(&self, _range: AddrRange) -> Result<(), Refusal> {
        Ok(())
    }

    /// Why a NIC cannot pin this allocation by its address, if the driver says so. Asked only
    /// after a registration has failed.
    fn obstacle(&self, _allocation: &Allocation) -> Option<&'static str> {
        None
    }

    /// Readies device memory for RDMA, and promises to report when the allocation has gone.
    /// Called before every registration, cached or not.
    fn watch_allocation(&self, allocation: &Allocation) -> Result<(), Unwatchable>;

    /// Whether the allocation still exists. If not, publishes an event. Asked on every hit.
    fn is_current(&self, allocation: &Allocation) -> bool;

    /// Publishes an event for each watched allocation that has gone. Called regularly while a
    /// cache keeps device memory.
    fn sweep(&self) {}

    /// Exports `range`, which starts inside `allocation`, as a dma-buf.
    fn export(&self, _allocation: &Allocation, _range: AddrRange) -> Result<DmaBuf, Refusal> {
        Err(Refusal::new("this monitor cannot export a dma-buf"))
    }
}
