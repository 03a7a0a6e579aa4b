//! Taking the place of `grdma`, the cache that Open MPI's transports ask for by name.
//!
//! Open MPI finds and opens its own component as it always does. We then replace the component's
//! one function, which makes a cache. So no MCA setting changes, and it does not matter whether
//! `grdma` is a file of its own, as in 4.1, or built in, as in 5.0.

mod abi;
#[deny(unsafe_code)]
mod cache;
mod module;
mod transport;

use abi::{Component, OpenMpi, Resources};
use module::Module;
use mrcache_process::{Library, Published, heap};
use mrcache_report::{self as report, State, Status};
use std::panic::catch_unwind;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The Open MPI whose `grdma` was replaced last.
static REPLACED: Published<OpenMpi> = Published::empty();
static CACHES: AtomicUsize = AtomicUsize::new(0);

/// # Safety
/// `opal` is libopen-pal, and `grdma` is null or its `grdma` component, which no thread is using.
pub(crate) unsafe fn replace(opal: Library, grdma: *mut Component) {
    if REPLACED.get().is_some_and(|known| known.has_cache_maker(grdma, make_cache)) {
        return;
    }
    // SAFETY: the caller's promise.
    let (name, found) = unsafe { (abi::name(grdma), OpenMpi::recognise(opal, grdma)) };
    match found.and_then(|found| heap::boxed(found).map_err(|_| "there is no memory")) {
        Ok(open_mpi) => {
            open_mpi.set_cache_maker(make_cache);
            open_mpi.patch_early(opal);
            REPLACED.replace(Some(open_mpi));
            report::note_peer(name, "grdma", || match CACHES.load(Relaxed) {
                0 => Status::new(State::Ready, "no transport has asked for this cache"),
                caches => Status::new(
                    State::Replaced,
                    format_args!("caches made by its transports: {caches}"),
                ),
            });
        }
        Err(why) => report::note_peer(name, "grdma", move || {
            Status::new(State::NotFed, format_args!("the plug-in stands aside: {why}"))
        }),
    }
}

/// The component's `rcache_init`.
unsafe extern "C" fn make_cache(resources: *const Resources) -> *mut abi::Module {
    let made = catch_unwind(|| {
        // SAFETY: Open MPI passes what a transport has filled in.
        unsafe { Module::open(REPLACED.get()?, resources.as_ref()?) }
    });
    let made = made.ok().flatten().inspect(|_| _ = CACHES.fetch_add(1, Relaxed));
    made.map_or(null_mut(), |module| module.as_ptr())
}
