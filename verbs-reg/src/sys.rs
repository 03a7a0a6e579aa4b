//! The few calls into libibverbs, as one table.

use crate::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};

pub const ACCESS_LOCAL_WRITE: c_uint = 1;
pub const ACCESS_REMOTE_WRITE: c_uint = 1 << 1;
pub const ACCESS_REMOTE_READ: c_uint = 1 << 2;
pub const ACCESS_REMOTE_ATOMIC: c_uint = 1 << 3;
pub const ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;

pub const FORK_UNNEEDED: c_int = 2;
pub const TRANSPORT_IWARP: c_int = 1;

/// A pointer to a structure that we only pass on.
pub type Opaque = *mut c_void;

/// The start of `struct ibv_device`.
#[repr(C)]
pub struct Device {
    pub ops: [Opaque; 2],
    pub node_type: c_int,
    pub transport_type: c_int,
}

/// `struct ibv_device_attr`, of which we read two fields.
#[repr(C)]
#[derive(Default)]
pub struct DeviceAttributes {
    before: [u64; 10],
    pub max_mr_size: u64,
    between: [u64; 6],
    pub max_mr: c_int,
    after: [u32; 23],
}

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
    pub query_device: unsafe extern "C" fn(Opaque, *mut DeviceAttributes) -> c_int,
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
    /// Since rdma-core 35.
    pub is_fork_initialized: Option<unsafe extern "C" fn() -> c_int>,
    /// Exported for the providers, and declared only in their header.
    pub dontfork_range: Option<unsafe extern "C" fn(*mut c_void, usize) -> c_int>,
}

#[cfg(not(feature = "link"))]
impl Library {
    /// Finds the process's libibverbs, or loads it. It stays loaded for good.
    pub fn load() -> Result<Self, Error> {
        use mrcache_process::{Library, heap};

        let missing = |reason| {
            heap::string(reason).map_or(Error::OutOfMemory, |reason| Error::NoLibrary { reason })
        };
        // SAFETY: the library's constructors have no preconditions. Each field has the type that
        // rdma-core's headers declare.
        unsafe {
            let library = Library::load(c"libibverbs.so.1").map_err(missing)?;
            Ok(Self {
                get_device_list: library.function(c"ibv_get_device_list").map_err(missing)?,
                free_device_list: library.function(c"ibv_free_device_list").map_err(missing)?,
                get_device_name: library.function(c"ibv_get_device_name").map_err(missing)?,
                open_device: library.function(c"ibv_open_device").map_err(missing)?,
                close_device: library.function(c"ibv_close_device").map_err(missing)?,
                query_device: library.function(c"ibv_query_device").map_err(missing)?,
                alloc_pd: library.function(c"ibv_alloc_pd").map_err(missing)?,
                dealloc_pd: library.function(c"ibv_dealloc_pd").map_err(missing)?,
                reg_mr: library.function(c"ibv_reg_mr").map_err(missing)?,
                dereg_mr: library.function(c"ibv_dereg_mr").map_err(missing)?,
                reg_mr_iova2: library.optional(c"ibv_reg_mr_iova2"),
                reg_dmabuf_mr: library.optional(c"ibv_reg_dmabuf_mr"),
                is_fork_initialized: library.optional(c"ibv_is_fork_initialized"),
                dontfork_range: library.optional(c"ibv_dontfork_range"),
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
        // rdma-sys has no bindings for these.
        unsafe extern "C" {
            fn ibv_is_fork_initialized() -> c_int;
            fn ibv_dontfork_range(base: *mut c_void, size: usize) -> c_int;
        }
        const _: () = {
            use std::mem::offset_of;
            assert!(size_of::<DeviceAttributes>() == size_of::<rdma_sys::ibv_device_attr>());
            assert!(
                offset_of!(DeviceAttributes, max_mr)
                    == offset_of!(rdma_sys::ibv_device_attr, max_mr)
            );
            assert!(offset_of!(Mr, lkey) == offset_of!(rdma_sys::ibv_mr, lkey));
            assert!(offset_of!(Mr, rkey) == offset_of!(rdma_sys::ibv_mr, rkey));
        };
        Ok(Self {
            get_device_list: adapt!(ibv_get_device_list(count: *mut c_int) -> *mut Opaque),
            free_device_list: adapt!(ibv_free_device_list(list: *mut Opaque) -> ()),
            get_device_name: adapt!(ibv_get_device_name(device: Opaque) -> *const c_char),
            open_device: adapt!(ibv_open_device(device: Opaque) -> Opaque),
            close_device: adapt!(ibv_close_device(context: Opaque) -> c_int),
            query_device: adapt!(ibv_query_device(context: Opaque, attributes: *mut DeviceAttributes) -> c_int),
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
            is_fork_initialized: Some(ibv_is_fork_initialized),
            dontfork_range: Some(ibv_dontfork_range),
        })
    }
}
