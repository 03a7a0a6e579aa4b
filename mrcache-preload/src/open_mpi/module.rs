//! The functions through which Open MPI calls one cache.
//!
//! A transport keeps a pointer to each registration and nothing for each use of it. So every use
//! holds the registration's canonical handle, and the one word of those handles is kept inside it.

use super::abi::{self, OpenMpi, Resources};
use super::cache;
use super::transport::{Registration, Transport, rights_of};
use monitor_core::page_size;
use mrcache::{Access, AcquireOptions, Cache, ErrorKind, Handle, Registrar};
use mrcache_process::heap;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::Relaxed;

/// It starts with what Open MPI knows, so that Open MPI's pointer is also one to the whole.
#[repr(C)]
pub(super) struct Module {
    functions: abi::Module,
    cache: Cache<Transport>,
}

impl Module {
    /// # Safety
    /// A transport of `open_mpi` has filled in the resources.
    pub(super) unsafe fn open(
        open_mpi: &OpenMpi,
        resources: &Resources,
    ) -> Option<NonNull<abi::Module>> {
        let room = heap::room::<Self>().ok()?;
        // SAFETY: the caller's promise.
        let transport =
            unsafe { Transport::new(*resources, open_mpi.layout(), room.as_ptr().cast()) }?;
        let cache = cache::open(|| transport, open_mpi.leaves_pinned()).ok()?;
        let functions = abi::Module {
            component: open_mpi.component(),
            register,
            deregister,
            find,
            // Our monitors hear all that Open MPI's hooks do. Without this function Open MPI also
            // has no occasion to end the job for freeing memory that is registered.
            invalidate_range: None,
            finalize,
            evict,
            lock: [0; _],
        };
        NonNull::new(Box::into_raw(Box::write(room, Self { functions, cache })).cast())
    }

    /// Turns a handle into the pointer that Open MPI later gives back.
    fn lend(&self, handle: Handle<Transport>) -> *mut u8 {
        let registration = handle.key().as_ptr();
        // SAFETY: the handle, and then its word, keeps the registration.
        let context = unsafe { self.cache.registrar().context(registration) };
        // The word never changes, and threads that share a registration should not fight over it.
        let word = handle.canonical().into_raw();
        if context.load(Relaxed) != word {
            context.store(word, Relaxed);
        }
        registration.as_ptr()
    }

    fn register(
        &self,
        addr: usize,
        len: usize,
        flags: u32,
        rights: Access,
    ) -> Result<*mut u8, c_int> {
        if addr == 0 || len == 0 {
            return self.register_past_cache(addr, len, flags, rights);
        }
        match cache::acquire(&self.cache, addr, len, flags, rights) {
            Ok(handle) => Ok(self.lend(handle)),
            Err(error) if error.kind() == ErrorKind::RangeWraps => Err(abi::ERROR),
            // That is what transports answer to `grdma` for nearly any failure.
            Err(_) => Err(abi::ERR_OUT_OF_RESOURCE),
        }
    }

    /// Our cache refuses an empty range and a null address, which `grdma` leaves to the transport
    /// in whole pages. Such a registration has no handle.
    fn register_past_cache(
        &self,
        addr: usize,
        len: usize,
        flags: u32,
        rights: Access,
    ) -> Result<*mut u8, c_int> {
        let base = addr - addr % page_size();
        let end = (addr + len).checked_next_multiple_of(page_size()).unwrap_or(usize::MAX);
        let pinned = self.cache.registrar().pin(base, end - base, flags, rights);
        pinned.map(|it| it.as_ptr().as_ptr()).map_err(|_| abi::ERR_OUT_OF_RESOURCE)
    }
}

/// Runs `step` on the module. A panic gives `failed`.
///
/// # Safety
/// `module` is from [`Module::open`], and has not been finalized.
unsafe fn with<T>(module: *mut abi::Module, failed: T, step: impl FnOnce(&Module) -> T) -> T {
    // SAFETY: the caller's promise.
    let module = unsafe { &*module.cast::<Module>() };
    catch_unwind(AssertUnwindSafe(|| step(module))).unwrap_or(failed)
}

unsafe extern "C" fn register(
    module: *mut abi::Module,
    addr: usize,
    len: usize,
    flags: u32,
    access: i32,
    registration: *mut *mut u8,
) -> c_int {
    // SAFETY: Open MPI passes its module, and room for the result.
    unsafe {
        let made =
            with(module, Err(abi::ERROR), |it| it.register(addr, len, flags, rights_of(access)));
        *registration = made.unwrap_or(null_mut());
        made.err().unwrap_or(abi::SUCCESS)
    }
}

unsafe extern "C" fn find(
    module: *mut abi::Module,
    addr: usize,
    len: usize,
    registration: *mut *mut u8,
) -> c_int {
    let step = |module: &Module| {
        let found = module.cache.find(addr, len, Access::LOCAL_READ, AcquireOptions::new());
        found.ok().flatten().map_or(null_mut(), |handle| module.lend(handle))
    };
    // SAFETY: as in `register`.
    unsafe { *registration = with(module, null_mut(), step) };
    abi::SUCCESS
}

unsafe extern "C" fn deregister(module: *mut abi::Module, registration: *mut u8) -> c_int {
    let Some(registration) = NonNull::new(registration) else { return abi::ERROR };
    // SAFETY: Open MPI gives each registration back to its module once for each time that it got it.
    let is_done = unsafe {
        with(module, false, |module| {
            let transport = module.cache.registrar();
            match transport.context(registration).load(Relaxed) {
                0 => transport.deregister(Registration::from_ptr(registration)).is_ok(),
                word => {
                    drop(Handle::<Transport>::from_raw(word));
                    true
                }
            }
        })
    };
    if is_done { abi::SUCCESS } else { abi::ERROR }
}

unsafe extern "C" fn evict(module: *mut abi::Module) -> bool {
    // SAFETY: Open MPI passes its module.
    unsafe { with(module, false, |module| module.cache.evict().unwrap_or(false)) }
}

unsafe extern "C" fn finalize(module: *mut abi::Module) {
    // SAFETY: Open MPI passes its module, for the last time.
    let module = unsafe { Box::from_raw(module.cast::<Module>()) };
    let _ = catch_unwind(AssertUnwindSafe(|| drop(module)));
}
