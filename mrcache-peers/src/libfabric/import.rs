//! The edge to libfabric: the monitor object that it imports, and the calls in both directions.

use super::feed::Feed;
use super::sys::{self, Fid, MemMonitor, MonitorOps};
use crate::library::function;
use monitor_core::{AddrRange, Refusal};
use mrcache_process::{Library, Thread, heap, outwait_loader};
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// One copy of libfabric's code for caches, which stays loaded. libfabric has one, and so has each
/// of its providers that is a plug-in.
#[derive(Clone, Copy)]
pub struct Libfabric(Entrance);

#[derive(Clone, Copy)]
enum Entrance {
    Library(sys::Open),
    Provider(sys::Import),
}

impl Libfabric {
    /// The copy in libfabric itself.
    pub fn library(library: Library) -> Result<Self, Refusal> {
        // SAFETY: the type is that of `rdma/fabric.h`.
        unsafe { function(library, c"fi_open") }.map(|open| Self(Entrance::Library(open)))
    }

    /// The copy in a plug-in.
    ///
    /// # Safety
    /// `import` is the plug-in's `ofi_monitor_import`, and the plug-in stays loaded.
    pub unsafe fn provider(import: NonNull<c_void>) -> Self {
        // SAFETY: the function has had this type since it was added.
        Self(Entrance::Provider(unsafe { transmute::<NonNull<c_void>, sys::Import>(import) }))
    }

    fn address(self) -> usize {
        match self.0 {
            Entrance::Library(open) => open as usize,
            Entrance::Provider(import) => import as usize,
        }
    }

    /// Returns libfabric's status.
    ///
    /// # Safety
    /// `monitor` is a `fid_mem_monitor`, which is never freed after a success.
    unsafe fn import(self, monitor: *mut Fid) -> c_int {
        let (name, mut cache) = (c"mr_cache".as_ptr(), null_mut());
        // SAFETY: these are the steps of `fi_open`, `fi_import_fid` and `fi_close`, or the one
        // function that those lead to.
        unsafe {
            let open = match self.0 {
                Entrance::Library(open) => open,
                Entrance::Provider(import) => return import(monitor),
            };
            match open(sys::VERSION, name, null_mut(), 0, 0, &raw mut cache, null_mut()) {
                0 => {
                    let ops = &*(*cache).ops;
                    let status = (ops.bind)(cache, monitor, 0);
                    (ops.close)(cache);
                    status
                }
                status => status,
            }
        }
    }
}

/// It starts with what libfabric knows, so that libfabric's pointer is also one to the whole.
#[repr(C)]
pub(super) struct Imported {
    monitor: UnsafeCell<MemMonitor>,
    libfabric: Libfabric,
    is_imported: AtomicBool,
    feed: Feed,
}

// SAFETY: libfabric writes to `monitor` only during the import, and it is read only afterwards.
unsafe impl Sync for Imported {}
// SAFETY: its pointers are to libfabric's statics.
unsafe impl Send for Imported {}

static OPS: MonitorOps =
    MonitorOps { size: size_of::<MonitorOps>(), start, stop, subscribe: watch, unsubscribe, valid };

impl Imported {
    pub(super) fn new(libfabric: Libfabric, feed: Feed) -> Self {
        let fid = Fid { class: sys::FI_CLASS_MEM_MONITOR, context: null_mut(), ops: null() };
        let monitor = MemMonitor { fid, export_ops: &OPS, import_ops: null() }.into();
        Self { monitor, libfabric, is_imported: false.into(), feed }
    }

    pub(super) fn feed(&self) -> &Feed {
        &self.feed
    }

    pub(super) fn deliver(&self) {
        let monitor = self.monitor.get();
        if self.feed.is_ours() {
            // SAFETY: the feed delivers only once libfabric has started the monitor, after its import.
            self.feed.deliver(|range| unsafe {
                ((*(*monitor).import_ops).notify)(monitor, range.start(), range.len());
            });
        }
    }

    pub(super) fn serves(&self, libfabric: Libfabric) -> bool {
        self.libfabric.address() == libfabric.address()
    }

    /// Starts the thread that tells libfabric of changes, unless it runs. Without the thread the
    /// cache would still be fresh, but freed memory would stay pinned.
    fn start(&'static self) -> io::Result<()> {
        if self.feed.start() && self.feed.is_ours() {
            let deliver = move || {
                loop {
                    self.feed.wait_for_change();
                    self.deliver();
                }
            };
            outwait_loader(|| Thread::spawn(c"mrcache-fabric", deliver))?.detach();
        }
        Ok(())
    }

    /// Hands the monitor to libfabric, which then keeps it alive for good.
    pub(super) fn import(self: &Arc<Self>) -> Result<(), Refusal> {
        // SAFETY: libfabric keeps the monitor only on success, and then it is never freed.
        let status = unsafe { self.libfabric.import(Arc::as_ptr(self).cast_mut().cast()) };
        match -status {
            0 => {
                std::mem::forget(self.clone());
                self.is_imported.store(true, SeqCst);
                Ok(())
            }
            libc::EBUSY => Err(Refusal::new(
                "libfabric already has an open domain, or a monitor from another library",
            )),
            errno => Err(Refusal::new(heap::text(format_args!(
                "libfabric does not take a monitor: {}",
                heap::shown(&io::Error::from_raw_os_error(errno))
            )))),
        }
    }

    /// A debug build of libfabric asserts, at exit, that its monitor has been closed. While a domain
    /// is open the monitor must stay, as a later destructor may close that domain.
    pub(super) fn withdraw(&self) {
        if self.feed.is_ours() && !self.feed.is_started() && self.is_imported.swap(false, SeqCst) {
            let fid = self.monitor.get().cast::<Fid>();
            // SAFETY: the import has filled in the operations.
            unsafe { ((*(*fid).ops).close)(fid) };
        }
    }
}

/// Runs `step` on the feed. A panic counts as no.
///
/// # Safety
///
/// `monitor` is the one that libfabric was given.
unsafe fn ask<T: Default>(monitor: *mut MemMonitor, step: impl FnOnce(&Feed) -> T) -> T {
    // SAFETY: the caller's promise.
    let feed = &unsafe { &*monitor.cast::<Imported>() }.feed;
    catch_unwind(AssertUnwindSafe(|| step(feed))).unwrap_or_default()
}

unsafe extern "C" fn start(monitor: *mut MemMonitor) -> c_int {
    // SAFETY: libfabric passes what it was given, which is never freed.
    let imported = unsafe { &*monitor.cast::<Imported>() };
    if let Ok(Err(why)) = catch_unwind(AssertUnwindSafe(|| imported.start())) {
        mrcache_log::warn!("libfabric hears of changes only at its hits: {}", heap::shown(&why));
    }
    0
}

unsafe extern "C" fn stop(monitor: *mut MemMonitor) {
    // SAFETY: as in `start`.
    unsafe { ask(monitor, Feed::stop) };
}

/// On an error libfabric serves the request and does not keep it.
unsafe extern "C" fn watch(monitor: *mut MemMonitor, addr: usize, len: usize) -> c_int {
    // SAFETY: as in `start`.
    let is_watched = unsafe { ask(monitor, |feed| feed.watch(AddrRange::saturating(addr, len))) };
    if is_watched { 0 } else { -libc::EOPNOTSUPP }
}

unsafe extern "C" fn unsubscribe(monitor: *mut MemMonitor, addr: usize, len: usize) {
    // SAFETY: as in `start`.
    unsafe { ask(monitor, |feed| feed.release(AddrRange::saturating(addr, len))) };
}

unsafe extern "C" fn valid(monitor: *mut MemMonitor, addr: usize, len: usize) -> bool {
    // SAFETY: as in `start`.
    unsafe { ask(monitor, |feed| feed.is_fresh(AddrRange::saturating(addr, len))) }
}
