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
    /// Memory that migrates between host and device. Only a registrar that says so can take it.
    Managed,
    /// Memory of any other vendor's device. Its monitor, or the transport that states the kind,
    /// chooses the number, which the registrar then sees. The cache gives it no meaning.
    Other(u16),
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
            Self::Other(number) => return write!(f, "kind-{number} device"),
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
    /// How many mappings it is made of. An ordinary allocation counts as one.
    pub mappings: u32,
}

impl Allocation {
    /// Describes an allocation.
    pub const fn new(kind: MemoryKind, device: u32, range: AddrRange, id: u64) -> Self {
        Self { kind, device, range, id, is_mapped: false, mappings: 1 }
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

/// The device side of a [`Monitor`](crate::Monitor), which gives it out through
/// [`as_device`](crate::Monitor::as_device). It tells the device's addresses from the host's, and
/// one allocation from the next at the same address.
///
/// | when | a cache calls |
/// |---|---|
/// | as it opens | [`prepare`](Self::prepare), and [`start`](crate::Monitor::start) only if the `monitors` option names the monitor |
/// | on every miss | [`is_in_use`](Self::is_in_use), and if so [`classify_range`](Self::classify_range) |
/// | on a miss in the device's memory | [`order_copies`](Self::order_copies) and [`watch_allocation`](Self::watch_allocation), and the registrar may call [`export`](Self::export) |
/// | on every hit there | [`is_current_in`](Self::is_current_in), which by default is [`is_current`](Self::is_current) |
/// | regularly, while it keeps device memory | [`sweep`](Self::sweep) |
///
/// Five methods are required. A monitor that hears of each free passes it to
/// [`notify`](crate::notify) before the address can be reused, and its `is_current` is then just
/// `true`. One that does not hear compares the allocation's ID with the driver's.
///
/// The methods are called from any thread, several at once, and never on the event path or under a
/// lock of the cache. The caller of a request may hold any lock of its own, so only `prepare` and
/// `start` may take the dynamic loader's. None may start a driver that the process has not started.
///
/// ```
/// use monitor_core::{AddrRange, Allocation, DeviceMonitor, MemoryKind, Refusal, Unwatchable};
/// # mod driver {
/// #     pub fn is_running() -> bool { true }
/// #     pub fn find(_: usize) -> Option<(usize, usize, u64)> { Some((4096, 8192, 7)) }
/// # }
///
/// struct Accelerator;
///
/// impl DeviceMonitor for Accelerator {
///     fn kind(&self) -> MemoryKind {
///         MemoryKind::Other(3)
///     }
///     fn is_in_use(&self) -> bool {
///         driver::is_running()
///     }
///     fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal> {
///         Ok(driver::find(addr).map(|(start, len, id)| {
///             Allocation::new(self.kind(), 0, AddrRange::saturating(start, len), id)
///         }))
///     }
///     fn watch_allocation(&self, _: &Allocation) -> Result<(), Unwatchable> {
///         Ok(())
///     }
///     fn is_current(&self, allocation: &Allocation) -> bool {
///         driver::find(allocation.range.start()).is_some_and(|(.., id)| id == allocation.id)
///     }
/// }
/// # assert!(Accelerator.is_current(&Accelerator.classify(5000)?.unwrap()));
/// # Ok::<(), Refusal>(())
/// ```
pub trait DeviceMonitor: Sync {
    /// The kind of memory that this monitor's devices have: [`MemoryKind::Other`] for a third
    /// party's.
    fn kind(&self) -> MemoryKind;

    /// Does beforehand what a request must not, such as looking for the driver's library. A forked
    /// child's cache opens again inside its first request, and calls this there too.
    fn prepare(&self) {}

    /// Whether the process is using the driver, or may be. Asked on every miss, so it must be cheap.
    fn is_in_use(&self) -> bool;

    /// The allocation that contains `addr`, or `None` if the driver does not know the address.
    /// An error says what is missing, or what the driver answered, and the request is then served
    /// uncached.
    fn classify(&self, addr: usize) -> Result<Option<Allocation>, Refusal>;

    /// As [`classify`](Self::classify) for the start of `range`. Where one registration can span
    /// several of the driver's mappings, the answer stands for all those that `range` touches,
    /// and stops being current when any one of them goes.
    fn classify_range(&self, range: AddrRange) -> Result<Option<Allocation>, Refusal> {
        self.classify(range.start())
    }

    /// The addresses within which other mappings may share a registration with this allocation.
    fn reservation(&self, allocation: &Allocation) -> AddrRange {
        allocation.range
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

    /// Whether the allocation still exists. If not, the cache retires the entry that it has asked
    /// for, and the monitor should publish an event for the sake of other entries and subscribers.
    fn is_current(&self, allocation: &Allocation) -> bool;

    /// As [`is_current`](Self::is_current), for those mappings of a watched allocation that `range`
    /// touches. It may also say `true` of a new mapping, once the old one's end has been published.
    fn is_current_in(&self, allocation: &Allocation, _range: AddrRange) -> bool {
        self.is_current(allocation)
    }

    /// Publishes an event for each watched allocation that has gone. Called regularly while a
    /// cache keeps device memory.
    fn sweep(&self) {}

    /// Exports `range`, which starts inside `allocation`, as a dma-buf.
    fn export(&self, _allocation: &Allocation, _range: AddrRange) -> Result<DmaBuf, Refusal> {
        Err(Refusal::new("this monitor cannot export a dma-buf"))
    }
}
