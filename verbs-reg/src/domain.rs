//! Protection domains: the caller's, or our own on a device opened by name.

use crate::Error;
use crate::error::no_memory;
use crate::sys::{self, Library, Opaque};
use mrcache::Access;
use mrcache_process::{generation, heap, is_generation};
use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io, mem, process, slice};

/// A protection domain. Clones share it.
#[derive(Clone)]
pub struct Domain(Arc<Inner>);

struct Inner {
    library: Library,
    pd: Opaque,
    /// Set if we opened the device, and so must free the domain and close it.
    context: Option<Opaque>,
    /// What keeps another binding's domain allocated.
    owner: Option<Box<dyn Owner>>,
    generation: u64,
    /// For where a denied call keeps the generation from changing.
    pid: u32,
}

/// It is only ever dropped, so a panic cannot show it in a broken state.
trait Owner: Send + UnwindSafe + RefUnwindSafe {}

impl<T: Send> Owner for AssertUnwindSafe<T> {}

impl Inner {
    fn is_inherited(&self) -> bool {
        !is_generation(self.generation) || self.pid != process::id()
    }
}

// SAFETY: libibverbs lets any thread use a context or a domain, several at once.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

impl Domain {
    /// Opens the device of that name, and allocates a domain on it. The last clone frees
    /// both; a cache keeps one until it is closed and its last handle dropped.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::open_device(Some(name))
    }

    /// As [`open`](Self::open), on the first device that libibverbs lists.
    pub fn open_first() -> Result<Self, Error> {
        Self::open_device(None)
    }

    /// Borrows a `struct ibv_pd *` from any binding. It stays the caller's to free.
    ///
    /// # Safety
    ///
    /// `pd` is null (an error) or was allocated by this process's libibverbs. It stays allocated
    /// until every cache that uses it has been closed and its last handle dropped.
    pub unsafe fn from_raw(pd: *mut c_void) -> Result<Self, Error> {
        // SAFETY: the caller's promise is the stronger one.
        unsafe { Self::from_owner(pd, ()) }
    }

    /// As [`from_raw`](Self::from_raw), and keeps the binding's `owner` of the domain until the last
    /// clone goes. A cache has a clone until it is closed and its last handle dropped, so they may
    /// all be dropped in any order. A forked child never drops the owner.
    ///
    /// # Safety
    ///
    /// `pd` is null (an error) or was allocated by this process's libibverbs, and stays allocated
    /// while `owner` lives. A key that is made without a cache is not used after the last clone.
    pub unsafe fn from_owner(pd: *mut c_void, owner: impl Send + 'static) -> Result<Self, Error> {
        if pd.is_null() {
            return Err(Error::NullDomain);
        }
        let owner = heap::boxed(AssertUnwindSafe(owner)).map_err(no_memory)?;
        Self::share(Library::load()?, pd, None, Some(owner))
    }

    /// The `struct ibv_pd *`, for making queue pairs. Destroy them before the domain is dropped.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.pd
    }

    /// The rights with which to acquire the local buffer that an RDMA read fills.
    ///
    /// That is `LOCAL_WRITE`, except on iWARP. There the data arrives as a write from the peer,
    /// so it is `REMOTE_WRITE`.
    pub fn read_target_access(&self) -> Access {
        // SAFETY: the domain is allocated. It starts with a pointer to its context, which starts
        // with a pointer to its device.
        let transport =
            unsafe { (***self.0.pd.cast::<*const *const sys::Device>()).transport_type };
        if transport == sys::TRANSPORT_IWARP { Access::REMOTE_WRITE } else { Access::LOCAL_WRITE }
    }

    /// The length of the device's largest registration, and how many it has room for. `None` if
    /// the device does not answer.
    pub(crate) fn limits(&self) -> Option<(usize, usize)> {
        let mut attributes = sys::DeviceAttributes::default();
        // SAFETY: the domain is allocated, and starts with a pointer to its context.
        let errno = unsafe { (self.0.library.query_device)(*self.0.pd.cast(), &mut attributes) };
        let most = attributes.max_mr.try_into().ok().filter(|_| errno == 0)?;
        Some((attributes.max_mr_size.try_into().unwrap_or(usize::MAX), most))
    }

    pub(crate) fn library(&self) -> &Library {
        &self.0.library
    }

    /// Whether this process is a forked child of the one that the domain belongs to.
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    fn share(
        library: Library,
        pd: Opaque,
        context: Option<Opaque>,
        owner: Option<Box<dyn Owner>>,
    ) -> Result<Self, Error> {
        let inner =
            Inner { library, pd, context, owner, generation: generation(), pid: process::id() };
        heap::arc(inner).map(Self).map_err(no_memory)
    }

    fn open_device(wanted: Option<&str>) -> Result<Self, Error> {
        let library = Library::load()?;
        let (context, name) = with_devices(&library, |devices, mut known| {
            let Some(at) = known.iter().position(|name| wanted.is_none_or(|wanted| wanted == name))
            else {
                let name = heap::string(wanted.unwrap_or("")).map_err(no_memory)?;
                return Err(Error::UnknownDevice { name, known });
            };
            let name = known.swap_remove(at);
            // SAFETY: the device is from a list that is still allocated.
            let context = unsafe { (library.open_device)(devices[at]) };
            Ok((checked(context, format_args!("ibv_open_device on {name}"))?, name))
        })?;
        // SAFETY: the context is open, and is closed only if nothing was made on it.
        let pd = unsafe {
            checked((library.alloc_pd)(context), format_args!("ibv_alloc_pd on {name}"))
                .inspect_err(|_| _ = (library.close_device)(context))?
        };
        Self::share(library, pd, Some(context), None)
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.0.pd).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A forked child shares the kernel's objects with its parent, and would destroy them.
        if self.is_inherited() {
            mem::forget(self.owner.take());
        } else if let Some(context) = self.context {
            // SAFETY: both are ours. If the caller left a queue pair on the domain, the first call
            // fails and the context stays open for it.
            unsafe {
                if (self.library.dealloc_pd)(self.pd) == 0 {
                    (self.library.close_device)(context);
                }
            }
        }
    }
}

/// The names of this machine's RDMA devices. Having none is [`Error::NoDevice`].
pub fn device_names() -> Result<Vec<String>, Error> {
    with_devices(&Library::load()?, |_, names| Ok(names))
}

/// Lends `body` the devices, of which there is at least one, and gives it their names.
fn with_devices<T>(
    library: &Library,
    body: impl FnOnce(&[Opaque], Vec<String>) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = unsafe { (library.get_device_list)(&mut count) };
    if list.is_null() && io::Error::last_os_error().raw_os_error() == Some(libc::ENOSYS) {
        return Err(Error::NoDevice); // The kernel has no RDMA support loaded.
    }
    checked(list, format_args!("ibv_get_device_list"))?;
    // SAFETY: the list has `count` devices, each with a name, until it is freed.
    unsafe {
        let (devices, mut names) = (slice::from_raw_parts(list, count as usize), Vec::new());
        let named = devices.iter().try_for_each(|&device| {
            let name = CStr::from_ptr((library.get_device_name)(device));
            heap::push(&mut names, heap::string(name.to_bytes().escape_ascii())?)
        });
        let result = named.map_err(no_memory).and_then(|()| match devices {
            [] => Err(Error::NoDevice),
            _ => body(devices, names),
        });
        (library.free_device_list)(list);
        result
    }
}

fn checked<T>(result: *mut T, call: fmt::Arguments<'_>) -> Result<*mut T, Error> {
    if result.is_null() {
        let error = io::Error::last_os_error();
        return Err(Error::Call { call: heap::string(call).map_err(no_memory)?, error });
    }
    Ok(result)
}
