//! The edge to libfabric: the monitor object that it imports, and the calls in both directions.

use super::feed::Feed;
use super::sys::{self, Fid, MemMonitor, MonitorOps};
use crate::library::function;
use monitor_core::{
    AddrRange, Event, InlineSubscriber, Refusal, Subscription, subscribe, subscribe_inline,
};
use mrcache_process::{Library, heap};
use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// One copy of libfabric, which stays loaded.
#[derive(Clone, Copy)]
pub(super) struct Libfabric(sys::Open);

impl Libfabric {
    pub(super) fn new(library: Library) -> Result<Self, Refusal> {
        // SAFETY: the type is that of `rdma/fabric.h`.
        unsafe { function(library, c"fi_open") }.map(Self)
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

    pub(super) fn serves(&self, libfabric: Libfabric) -> bool {
        std::ptr::fn_addr_eq(self.libfabric.0, libfabric.0)
    }

    /// An event is queued for the dispatch thread after the inline subscribers have had it.
    pub(super) fn listen(self: &Arc<Self>) -> io::Result<[Subscription; 2]> {
        struct Recorder(Arc<Imported>);
        // SAFETY: the feed only records.
        unsafe impl InlineSubscriber for Recorder {
            fn on_event(&self, event: Event) {
                self.0.feed.record(event);
            }
        }
        let (recorder, this) = (Recorder(self.clone()), self.clone());
        let delivery = subscribe(AddrRange::ALL, move |_| this.deliver())?;
        Ok([delivery, subscribe_inline(AddrRange::ALL, recorder)?])
    }

    fn deliver(&self) {
        let monitor = self.monitor.get();
        // SAFETY: the feed delivers only once libfabric has started the monitor, after its import.
        self.feed.deliver(|range| unsafe {
            ((*(*monitor).import_ops).notify)(monitor, range.start(), range.len());
        });
    }

    /// Hands the monitor to libfabric, which then keeps it alive for good.
    pub(super) fn import(self: &Arc<Self>) -> Result<(), Refusal> {
        let (name, mut cache) = (c"mr_cache".as_ptr(), null_mut());
        let open = self.libfabric.0;
        // SAFETY: these are the steps of `fi_open`, `fi_import_fid` and `fi_close`. libfabric keeps
        // the monitor only on success, and then it is never freed.
        let status = unsafe {
            match open(sys::VERSION, name, null_mut(), 0, 0, &raw mut cache, null_mut()) {
                0 => {
                    let ops = &*(*cache).ops;
                    let status = (ops.bind)(cache, Arc::as_ptr(self).cast_mut().cast(), 0);
                    (ops.close)(cache);
                    status
                }
                status => status,
            }
        };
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
    // SAFETY: libfabric passes what it was given.
    unsafe { ask(monitor, |feed| feed.set_started(true)) };
    0
}

unsafe extern "C" fn stop(monitor: *mut MemMonitor) {
    // SAFETY: as in `start`.
    unsafe { ask(monitor, |feed| feed.set_started(false)) };
}

/// On an error libfabric serves the request and does not keep it.
unsafe extern "C" fn watch(monitor: *mut MemMonitor, addr: usize, len: usize) -> c_int {
    // SAFETY: as in `start`.
    let is_watched = unsafe { ask(monitor, |feed| feed.watch(AddrRange::saturating(addr, len))) };
    if is_watched { 0 } else { -libc::EOPNOTSUPP }
}

/// A watch lasts as long as its mapping.
unsafe extern "C" fn unsubscribe(_: *mut MemMonitor, _: usize, _: usize) {}

unsafe extern "C" fn valid(monitor: *mut MemMonitor, addr: usize, len: usize) -> bool {
    // SAFETY: as in `start`.
    unsafe { ask(monitor, |feed| feed.is_fresh(AddrRange::saturating(addr, len))) }
}
