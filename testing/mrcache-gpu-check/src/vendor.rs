//! The two vendors.

use monitor_core::{DeviceMonitor, MemoryKind, Monitor};
use mrcache_process::Library;

#[derive(Clone, Copy, PartialEq)]
pub enum Vendor {
    Cuda,
    Hip,
}

impl Vendor {
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Hip];

    /// The first value for CUDA, the second for HIP.
    pub fn pick<T>(self, cuda: T, hip: T) -> T {
        if self == Self::Cuda { cuda } else { hip }
    }

    pub fn monitor(self) -> &'static dyn Monitor {
        self.pick(monitor_cuda::MONITOR, monitor_hip::MONITOR)
    }

    pub fn device_monitor(self) -> &'static dyn DeviceMonitor {
        self.monitor().as_device().expect("both monitor devices")
    }

    pub fn name(self) -> &'static str {
        self.monitor().name()
    }

    pub fn kind(self) -> MemoryKind {
        self.device_monitor().kind()
    }

    pub fn is_loaded(self) -> bool {
        monitor_gpu::loaded(self.pick("libcuda.so", "libamdhip64")).next().is_some()
    }

    /// Loads the library as a program would, and initialises nothing.
    pub fn load(self) -> Option<Library> {
        let hip =
            [c"libamdhip64.so", c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so.5"];
        let sonames: &[&std::ffi::CStr] = self.pick(&[c"libcuda.so.1"], &hip);
        // SAFETY: the vendor's library may be loaded at any time.
        sonames.iter().find_map(|soname| unsafe { Library::load(soname) }.ok())
    }
}
