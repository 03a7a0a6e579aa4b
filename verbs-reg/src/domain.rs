//! Protection domains: the caller's, or our own on a device opened by name.

use crate::Error;
use crate::sys::{Library, Opaque};
use monitor_core::internal::{generation, is_generation};
use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::{fmt, io, slice};

/// A protection domain. Clones share it.
#[derive(Clone)]
pub struct Domain(Arc<Shared>);

struct Shared {
    library: Library,
    pd: Opaque,
    /// Set if we opened the device, and so must free the domain and close it.
    context: Option<Opaque>,
    generation: u64,
}

// SAFETY: libibverbs lets any thread use a context or a domain, several at once.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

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
        if pd.is_null() {
            return Err(Error::NullDomain);
        }
        Ok(Self::share(Library::load()?, pd, None))
    }

    /// The `struct ibv_pd *`, for making queue pairs. Destroy them before the domain is dropped.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.pd
    }

    pub(crate) fn library(&self) -> &Library {
        &self.0.library
    }

    /// Whether this process is a forked child of the one that the domain belongs to.
    pub(crate) fn is_inherited(&self) -> bool {
        !is_generation(self.0.generation)
    }

    fn share(library: Library, pd: Opaque, context: Option<Opaque>) -> Self {
        Self(Arc::new(Shared { library, pd, context, generation: generation() }))
    }

    fn open_device(wanted: Option<&str>) -> Result<Self, Error> {
        let library = Library::load()?;
        let (context, name) = with_devices(&library, |devices| {
            let found = devices.iter().find(|(_, name)| wanted.is_none_or(|wanted| wanted == name));
            let Some((device, name)) = found else {
                let known = devices.into_iter().map(|(_, name)| name).collect();
                return Err(Error::UnknownDevice { name: wanted.unwrap_or("").into(), known });
            };
            // SAFETY: the device is from a list that is still allocated.
            let context = unsafe { (library.open_device)(*device) };
            Ok((checked(context, "ibv_open_device", name)?, name.clone()))
        })?;
        // SAFETY: the context is open, and is closed only if nothing was made on it.
        let pd = unsafe {
            checked((library.alloc_pd)(context), "ibv_alloc_pd", &name)
                .inspect_err(|_| _ = (library.close_device)(context))?
        };
        Ok(Self::share(library, pd, Some(context)))
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.0.pd).finish()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A forked child shares the kernel's objects with its parent, and would destroy them.
        if let Some(context) = self.context.filter(|_| is_generation(self.generation)) {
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
    with_devices(&Library::load()?, |devices| {
        Ok(devices.into_iter().map(|(_, name)| name).collect())
    })
}

/// Lends `body` the devices, of which there is at least one, with their names.
fn with_devices<T>(
    library: &Library,
    body: impl FnOnce(Vec<(Opaque, String)>) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = unsafe { (library.get_device_list)(&mut count) };
    if list.is_null() {
        let error = io::Error::last_os_error();
        return Err(match error.raw_os_error() {
            // The kernel has no RDMA support loaded.
            Some(libc::ENOSYS) => Error::NoDevice,
            _ => Error::Call { call: "ibv_get_device_list".into(), error },
        });
    }
    // SAFETY: the list has `count` devices, each with a name, until it is freed.
    unsafe {
        let name = |device| CStr::from_ptr((library.get_device_name)(device)).to_string_lossy();
        let devices = slice::from_raw_parts(list, count as usize).iter();
        let devices: Vec<_> = devices.map(|&device| (device, name(device).into_owned())).collect();
        let result = if devices.is_empty() { Err(Error::NoDevice) } else { body(devices) };
        (library.free_device_list)(list);
        result
    }
}

fn checked(result: Opaque, call: &str, device: &str) -> Result<Opaque, Error> {
    if result.is_null() {
        let error = io::Error::last_os_error();
        return Err(Error::Call { call: format!("{call} on {device}"), error });
    }
    Ok(result)
}
