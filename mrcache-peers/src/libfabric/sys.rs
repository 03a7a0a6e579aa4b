//! The parts of `rdma/fabric.h` and `rdma/fi_ext.h` that import a monitor.

use mrcache_process::variable;
use std::ffi::{c_char, c_int, c_void};

/// The first version with the import interface, as `FI_VERSION` packs it.
pub(super) const VERSION: u32 = 1 << 16 | 13;
pub(super) const FI_CLASS_MEM_MONITOR: usize = 23;

/// The monitor that the user has named for libfabric.
pub(super) fn chosen_monitor() -> Option<&'static str> {
    variable(c"FI_MR_CACHE_MONITOR")?.to_str().ok()
}

/// At least as many entries as one of libfabric's caches may have. Its default is 1,024,
/// and some providers raise that by themselves.
pub(super) fn cache_size() -> usize {
    let set =
        variable(c"FI_MR_CACHE_MAX_COUNT").and_then(|it| it.to_str().ok()?.trim().parse().ok());
    set.unwrap_or(0).max(16_384)
}

/// `ofi_monitor_import`.
pub(super) type Import = unsafe extern "C" fn(monitor: *mut Fid) -> c_int;

pub(super) type Open = unsafe extern "C" fn(
    version: u32,
    name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    fid: *mut *mut Fid,
    context: *mut c_void,
) -> c_int;

#[repr(C)]
pub(super) struct Fid {
    pub(super) class: usize,
    pub(super) context: *mut c_void,
    pub(super) ops: *const FidOps,
}

/// The start of `struct fi_ops`.
#[repr(C)]
pub(super) struct FidOps {
    size: usize,
    pub(super) close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub(super) bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
}

/// `struct fid_mem_monitor`. libfabric fills in `import_ops` and the rest of `fid`.
#[repr(C)]
pub(super) struct MemMonitor {
    pub(super) fid: Fid,
    pub(super) export_ops: &'static MonitorOps,
    pub(super) import_ops: *const NotifyOps,
}

#[repr(C)]
pub(super) struct MonitorOps {
    pub(super) size: usize,
    pub(super) start: unsafe extern "C" fn(*mut MemMonitor) -> c_int,
    pub(super) stop: unsafe extern "C" fn(*mut MemMonitor),
    pub(super) subscribe: unsafe extern "C" fn(*mut MemMonitor, usize, usize) -> c_int,
    pub(super) unsubscribe: unsafe extern "C" fn(*mut MemMonitor, usize, usize),
    pub(super) valid: unsafe extern "C" fn(*mut MemMonitor, usize, usize) -> bool,
}

#[repr(C)]
pub(super) struct NotifyOps {
    pub(super) size: usize,
    pub(super) notify: unsafe extern "C" fn(*mut MemMonitor, usize, usize),
}
