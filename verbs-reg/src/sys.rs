//! The few calls into libibverbs, as one table.

use crate::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};

pub const ACCESS_LOCAL_WRITE: c_uint = 1;
pub const ACCESS_REMOTE_WRITE: c_uint = 1 << 1;
pub const ACCESS_REMOTE_READ: c_uint = 1 << 2;
pub const ACCESS_REMOTE_ATOMIC: c_uint = 1 << 3;
pub const ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;

/// A pointer to a structure that we only pass on.
pub type Opaque = *mut c_void;

/// `struct ibv_mr`.
#[repr(C)]
pub struct Mr {
    pub context: Opaque,
    pub pd: Opaque,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// Each field is the function of that name with `ibv_` before it.
pub struct Library {
    pub get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut Opaque,
    pub free_device_list: unsafe extern "C" fn(*mut Opaque),
    pub get_device_name: unsafe extern "C" fn(Opaque) -> *const c_char,
    pub open_device: unsafe extern "C" fn(Opaque) -> Opaque,
    pub close_device: unsafe extern "C" fn(Opaque) -> c_int,
    pub alloc_pd: unsafe extern "C" fn(Opaque) -> Opaque,
    pub dealloc_pd: unsafe extern "C" fn(Opaque) -> c_int,
    pub reg_mr: unsafe extern "C" fn(Opaque, *mut c_void, usize, c_int) -> *mut Mr,
    pub dereg_mr: unsafe extern "C" fn(*mut Mr) -> c_int,
    /// Since rdma-core 28.
    pub reg_mr_iova2:
        Option<unsafe extern "C" fn(Opaque, *mut c_void, usize, u64, c_uint) -> *mut Mr>,
    /// Since rdma-core 34.
    pub reg_dmabuf_mr:
        Option<unsafe extern "C" fn(Opaque, u64, usize, u64, c_int, c_int) -> *mut Mr>,
}

#[cfg(not(feature = "link"))]
impl Library {
    /// Finds the process's libibverbs, or loads it. It stays loaded for good.
    pub fn load() -> Result<Self, Error> {
        use monitor_core::internal::heap;
        use std::ffi::CStr;

        /// Takes the loader's last error.
        fn missing() -> Error {
            // SAFETY: null, or a C string that lasts until this thread's next call to the loader.
            let said = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
            let said = said.and_then(|said| said.to_str().ok()).unwrap_or("no reason given");
            heap::string(said).map_or(Error::OutOfMemory, |reason| Error::NoLibrary { reason })
        }
        /// # Safety
        /// `library` is open for good, and `F` is the pointer type of the function `name`.
        unsafe fn get<F>(library: Opaque, name: &CStr) -> Result<F, Error> {
            // SAFETY: the caller's promise.
            unsafe {
                let address = libc::dlsym(library, name.as_ptr());
                if address.is_null() {
                    Err(missing())
                } else {
                    Ok(std::mem::transmute_copy(&address))
                }
            }
        }
        // SAFETY: the library's constructors have no preconditions. Each field has the type that
        // <infiniband/verbs.h> declares, and the library is never unloaded.
        unsafe {
            let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY);
            if library.is_null() {
                return Err(missing());
            }
            Ok(Self {
                get_device_list: get(library, c"ibv_get_device_list")?,
                free_device_list: get(library, c"ibv_free_device_list")?,
                get_device_name: get(library, c"ibv_get_device_name")?,
                open_device: get(library, c"ibv_open_device")?,
                close_device: get(library, c"ibv_close_device")?,
                alloc_pd: get(library, c"ibv_alloc_pd")?,
                dealloc_pd: get(library, c"ibv_dealloc_pd")?,
                reg_mr: get(library, c"ibv_reg_mr")?,
                dereg_mr: get(library, c"ibv_dereg_mr")?,
                reg_mr_iova2: get(library, c"ibv_reg_mr_iova2").ok(),
                reg_dmabuf_mr: get(library, c"ibv_reg_dmabuf_mr").ok(),
            })
        }
    }
}

#[cfg(feature = "link")]
impl Library {
    /// The functions that the program is linked to.
    pub fn load() -> Result<Self, Error> {
        /// rdma-sys's function, behind our opaque pointers.
        macro_rules! adapt {
            ($function:ident($($arg:ident: $type:ty),*) -> $result:ty) => {{
                unsafe extern "C" fn call($($arg: $type),*) -> $result {
                    // SAFETY: the caller keeps the function's contract.
                    unsafe { rdma_sys::$function($($arg as _),*) as _ }
                }
                call
            }};
        }
        const _: () = {
            use std::mem::offset_of;
            assert!(offset_of!(Mr, lkey) == offset_of!(rdma_sys::ibv_mr, lkey));
            assert!(offset_of!(Mr, rkey) == offset_of!(rdma_sys::ibv_mr, rkey));
        };
        Ok(Self {
            get_device_list: adapt!(ibv_get_device_list(count: *mut c_int) -> *mut Opaque),
            free_device_list: adapt!(ibv_free_device_list(list: *mut Opaque) -> ()),
            get_device_name: adapt!(ibv_get_device_name(device: Opaque) -> *const c_char),
            open_device: adapt!(ibv_open_device(device: Opaque) -> Opaque),
            close_device: adapt!(ibv_close_device(context: Opaque) -> c_int),
            alloc_pd: adapt!(ibv_alloc_pd(context: Opaque) -> Opaque),
            dealloc_pd: adapt!(ibv_dealloc_pd(pd: Opaque) -> c_int),
            reg_mr: adapt!(
                ibv_reg_mr(pd: Opaque, addr: *mut c_void, len: usize, access: c_int) -> *mut Mr
            ),
            dereg_mr: adapt!(ibv_dereg_mr(mr: *mut Mr) -> c_int),
            reg_mr_iova2: Some(adapt!(ibv_reg_mr_iova2(
                pd: Opaque, addr: *mut c_void, len: usize, iova: u64, access: c_uint
            ) -> *mut Mr)),
            reg_dmabuf_mr: Some(adapt!(ibv_reg_dmabuf_mr(
                pd: Opaque, offset: u64, len: usize, iova: u64, fd: c_int, access: c_int
            ) -> *mut Mr)),
        })
    }
}
