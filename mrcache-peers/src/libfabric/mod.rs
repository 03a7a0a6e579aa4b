//! Being libfabric's imported monitor.
//!
//! libfabric's `notify` takes the lock under which its cache calls `malloc`, so the event path
//! never calls it. That path records in a backlog, and the dispatch thread passes the backlog on.
//! Before each hit libfabric asks whether the entry is `valid`, and the answer is no while an
//! event on it is still on its way.

mod backlog;
mod sources;
mod sys;

use crate::library::{function, load};
use crate::not_subscribed;
use backlog::Backlog;
use monitor_core::internal::heap::{self, NoMemory};
use monitor_core::internal::{PerProcess, Published, generation, is_generation};
use monitor_core::{
    AddrRange, Event, InlineSubscriber, Refusal, Subscription, subscribe, subscribe_inline,
};
use mrcache::Config;
use sources::Sources;
use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use sys::{Fid, MemMonitor, MonitorOps};

/// Makes the monitors that `config` chooses the monitor of libfabric's registration caches, for
/// host memory and for the life of the process. libfabric then patches nothing.
///
/// It loads `libfabric.so.1` (1.13 or later) unless the process has it. Call it before the first
/// domain is opened. libfabric takes one such monitor, so it fails if Open MPI or another copy of
/// mrcache was first. After a success, a further call does nothing.
///
/// Only `monitors` and `strict` matter in `config`. Memory that cannot be watched is not cached,
/// and in a forked child nothing is.
///
/// It relies on libfabric's check before each hit, which the TID cache of the `opx` provider does
/// not always make: with that provider, set `FI_OPX_TID_DISABLE=1` or do not feed.
///
/// The dispatch thread takes libfabric's locks, and the monitors are asked to watch under them,
/// so this is outside the promise that no monitor takes part in a lock cycle.
pub fn feed_libfabric(config: &Config) -> Result<(), Refusal> {
    if IMPORTED.get().is_some() {
        return Ok(());
    }
    // SAFETY: the name is a C string. Whoever changes the environment excludes its readers.
    if !unsafe { libc::getenv(c"FI_MR_CACHE_MONITOR".as_ptr()) }.is_null() {
        return Err(Refusal::new("FI_MR_CACHE_MONITOR can override an imported monitor: unset it"));
    }
    // SAFETY: the type is that of `rdma/fabric.h`.
    let open: sys::Open = unsafe { function(load(c"libfabric.so.1")?, c"fi_open") }?;
    let feed = heap::arc(Feed::new(Sources::start(config)?)?)?;
    let subscriptions = listen(&feed).map_err(not_subscribed)?;
    // libfabric's import takes no lock, and would refuse the second of two racing callers.
    static IMPORTING: PerProcess<Mutex<()>> = PerProcess::new();
    let _alone = IMPORTING.get()?.lock().unwrap_or_else(PoisonError::into_inner);
    if IMPORTED.get().is_some() {
        return Ok(());
    }
    let feed = heap::boxed(feed)?;
    feed.import(open)?;
    std::mem::forget(subscriptions);
    IMPORTED.get_or_set(feed);
    let _ = monitor_core::internal::at_exit(withdraw); // The feed works without it.
    Ok(())
}

/// The feed that libfabric has, which is never freed.
static IMPORTED: Published<Arc<Feed>> = Published::empty();

/// Starts with what libfabric knows, so that its pointer is also one to the whole.
#[repr(C)]
struct Feed {
    monitor: UnsafeCell<MemMonitor>,
    sources: Sources,
    backlog: Backlog,
    /// Whether libfabric has a cache. Before its first, its list of them is not initialised.
    /// A watch sets it too: a second domain can cache while the first has yet to call `start`.
    is_started: AtomicBool,
    generation: u64,
}

// SAFETY: libfabric writes to `monitor` only during the import, and it is read only afterwards.
unsafe impl Sync for Feed {}
// SAFETY: its pointers are to libfabric's statics.
unsafe impl Send for Feed {}

static OPS: MonitorOps =
    MonitorOps { size: size_of::<MonitorOps>(), start, stop, subscribe: watch, unsubscribe, valid };

impl Feed {
    fn new(sources: Sources) -> Result<Self, NoMemory> {
        let fid = Fid { class: sys::FI_CLASS_MEM_MONITOR, context: null_mut(), ops: null() };
        Ok(Self {
            monitor: MemMonitor { fid, export_ops: &OPS, import_ops: null() }.into(),
            sources,
            backlog: Backlog::new()?,
            is_started: false.into(),
            generation: generation(),
        })
    }

    fn deliver(&self) {
        // A child may have inherited libfabric's lock from a thread that it does not have.
        if !is_generation(self.generation) {
            return;
        }
        self.backlog.drain(|range| {
            if self.is_started.load(SeqCst) {
                let monitor = self.monitor.get();
                // SAFETY: libfabric starts only a monitor that it has imported.
                unsafe { ((*(*monitor).import_ops).notify)(monitor, range.start(), range.len()) };
            }
        });
    }

    fn import(&self, open: sys::Open) -> Result<(), Refusal> {
        let (name, mut cache) = (c"mr_cache".as_ptr(), null_mut());
        // SAFETY: these are the steps of `fi_open`, `fi_import_fid` and `fi_close`. libfabric keeps
        // the monitor only on success, and then it is never freed.
        let status = unsafe {
            match open(sys::VERSION, name, null_mut(), 0, 0, &raw mut cache, null_mut()) {
                0 => {
                    let ops = &*(*cache).ops;
                    let status = (ops.bind)(cache, std::ptr::from_ref(self).cast_mut().cast(), 0);
                    (ops.close)(cache);
                    status
                }
                status => status,
            }
        };
        match -status {
            0 => Ok(()),
            libc::EBUSY => Err(Refusal::new(
                "libfabric already has an open domain, or a monitor from another library",
            )),
            errno => Err(Refusal::new(heap::text(format_args!(
                "libfabric does not take a monitor: {}",
                heap::shown(&io::Error::from_raw_os_error(errno))
            )))),
        }
    }
}

/// An event is queued for the dispatch thread after the inline subscribers have had it.
fn listen(feed: &Arc<Feed>) -> io::Result<[Subscription; 2]> {
    struct Recorder(Arc<Feed>);
    // SAFETY: the backlog only records.
    unsafe impl InlineSubscriber for Recorder {
        fn on_event(&self, event: Event) {
            self.0.backlog.on_event(event);
        }
    }
    let (recorder, feed) = (Recorder(feed.clone()), feed.clone());
    let delivery = subscribe(AddrRange::ALL, move |_| feed.deliver())?;
    Ok([delivery, subscribe_inline(AddrRange::ALL, recorder)?])
}

/// A debug build of libfabric asserts, at exit, that its monitor has been closed. While a domain is
/// open the monitor must stay, as a later destructor may close that domain.
extern "C" fn withdraw() {
    let Some(feed) = IMPORTED.get() else { return };
    // SAFETY: this runs only after the import, which has filled in the operations.
    unsafe {
        if is_generation(feed.generation) && !feed.is_started.load(SeqCst) {
            let fid = feed.monitor.get().cast::<Fid>();
            ((*(*fid).ops).close)(fid);
        }
    }
}

/// Whether `check` holds, in the process that set the feed up. A panic counts as no.
///
/// # Safety
///
/// `monitor` is the one that libfabric was given.
unsafe fn holds(monitor: *mut MemMonitor, check: impl FnOnce(&Feed) -> bool) -> bool {
    // SAFETY: the caller's promise.
    let feed = unsafe { &*monitor.cast::<Feed>() };
    is_generation(feed.generation)
        && catch_unwind(AssertUnwindSafe(|| check(feed))).unwrap_or(false)
}

unsafe extern "C" fn start(monitor: *mut MemMonitor) -> c_int {
    // SAFETY: libfabric passes what it was given.
    unsafe { &*monitor.cast::<Feed>() }.is_started.store(true, SeqCst);
    0
}

unsafe extern "C" fn stop(monitor: *mut MemMonitor) {
    // SAFETY: as in `start`.
    unsafe { &*monitor.cast::<Feed>() }.is_started.store(false, SeqCst);
}

/// On an error libfabric serves the request and does not keep it.
unsafe extern "C" fn watch(monitor: *mut MemMonitor, addr: usize, len: usize) -> c_int {
    let range = AddrRange::saturating(addr, len);
    // SAFETY: as in `start`.
    let is_watched = unsafe { start(monitor) == 0 && holds(monitor, |it| it.sources.watch(range)) };
    if is_watched { 0 } else { -libc::EOPNOTSUPP }
}

/// A watch lasts as long as its mapping.
unsafe extern "C" fn unsubscribe(_: *mut MemMonitor, _: usize, _: usize) {}

unsafe extern "C" fn valid(monitor: *mut MemMonitor, addr: usize, len: usize) -> bool {
    let range = AddrRange::saturating(addr, len);
    // SAFETY: as in `start`.
    unsafe { holds(monitor, |feed| feed.sources.settle() && !feed.backlog.touches(range)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicPtr;

    #[test]
    fn an_entry_that_is_cached_before_the_monitor_is_started_is_invalidated() {
        static TOLD: AtomicPtr<u8> = AtomicPtr::new(null_mut());
        unsafe extern "C" fn notify(_: *mut MemMonitor, addr: usize, _: usize) {
            TOLD.store(addr as *mut u8, SeqCst);
        }
        testkit::isolated(|| {
            let mut feed = Feed::new(Sources::start(&Config::default()).unwrap()).unwrap();
            let (ops, pages) = (sys::NotifyOps { size: 0, notify }, testkit::Pages::new(1));
            feed.monitor.get_mut().import_ops = &ops;
            // SAFETY: the pointer is the one that libfabric would be given.
            assert_eq!(unsafe { watch((&raw mut feed).cast(), pages.addr, pages.len) }, 0);
            let range = AddrRange::saturating(pages.addr, pages.len);
            feed.backlog.on_event(Event::new(range, monitor_core::Cause::Unmapped));
            feed.deliver();
            assert_eq!(TOLD.load(SeqCst) as usize, pages.addr);
        });
    }

    #[test]
    fn a_forked_child_keeps_nothing() {
        testkit::isolated(|| {
            let feed = Feed::new(Sources::start(&Config::default()).unwrap()).unwrap();
            let (monitor, pages) = ((&raw const feed).cast_mut().cast(), testkit::Pages::new(1));
            // SAFETY: the pointer is the one that libfabric would be given.
            let answers = || unsafe {
                (watch(monitor, pages.addr, pages.len), valid(monitor, pages.addr, pages.len))
            };
            assert_eq!(answers(), (0, true));
            testkit::in_fork(|| assert_eq!(answers(), (-libc::EOPNOTSUPP, false)));
        });
    }
}
