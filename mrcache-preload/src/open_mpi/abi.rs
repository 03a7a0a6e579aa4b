//! The few structures of Open MPI 4.1 and 5.0 that a cache deals in, from `opal/mca/rcache/rcache.h`.
//!
//! They are declared here so that one build serves both, without their headers. What differs with
//! the version or with the options of `configure` is worked out from the sizes of Open MPI's classes.

use mrcache_process::Library;
use std::ffi::{CStr, c_int, c_void};
use std::fmt::{self, Display};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

const KNOWN_SERIES: [[c_int; 2]; 2] = [[4, 1], [5, 0]];

pub(super) const SUCCESS: c_int = 0;
pub(super) const ERROR: c_int = -1;
pub(super) const ERR_OUT_OF_RESOURCE: c_int = -2;

pub(super) const FLAG_CACHE_BYPASS: u32 = 0x1;
pub(super) const FLAG_PERSIST: u32 = 0x2;
pub(super) const FLAG_ACCELERATOR_MEM: u32 = 0x8;

/// `mca_rcache_base_component_t`. Its start is the same in every version since 1.7.
#[repr(C)]
pub(crate) struct Component {
    mca_version: [c_int; 3],
    project_name: [u8; 16],
    project_version: [c_int; 3],
    type_name: [u8; 32],
    type_version: [c_int; 3],
    component_name: [u8; 64],
    component_version: [c_int; 3],
    open_close_query_register: [*const c_void; 4],
    flags_and_reserved: [u32; 8],
    data: [u32; 9],
    rcache_init: Option<CacheMaker>,
}

pub(super) type CacheMaker = unsafe extern "C" fn(*const Resources) -> *mut Module;

/// `mca_rcache_base_resources_t`, in which a transport describes itself.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Resources {
    pub(super) cache_name: *const c_void,
    pub(super) reg_data: *mut c_void,
    pub(super) sizeof_reg: usize,
    pub(super) register_mem: unsafe extern "C" fn(*mut c_void, usize, usize, *mut u8) -> c_int,
    pub(super) deregister_mem: unsafe extern "C" fn(*mut c_void, *mut u8) -> c_int,
}

/// `mca_rcache_base_module_t`.
#[repr(C)]
pub(super) struct Module {
    pub(super) component: *const Component,
    pub(super) register:
        unsafe extern "C" fn(*mut Module, usize, usize, u32, i32, *mut *mut u8) -> c_int,
    pub(super) deregister: unsafe extern "C" fn(*mut Module, *mut u8) -> c_int,
    pub(super) find: unsafe extern "C" fn(*mut Module, usize, usize, *mut *mut u8) -> c_int,
    pub(super) invalidate_range: Option<unsafe extern "C" fn(*mut Module, usize, usize) -> c_int>,
    pub(super) finalize: unsafe extern "C" fn(*mut Module),
    pub(super) evict: unsafe extern "C" fn(*mut Module) -> bool,
    /// Room for an `opal_mutex_t`, which only a module's own code uses.
    pub(super) lock: [u64; 32],
}

/// The fields of `mca_rcache_base_registration_t` that follow its base class.
#[repr(C)]
pub(super) struct Fields {
    pub(super) rcache: *const Module,
    pub(super) base: usize,
    /// The last byte.
    pub(super) bound: usize,
    pub(super) alloc_base: usize,
    pub(super) ref_count: i32,
    pub(super) flags: u32,
    /// It is the cache's own.
    pub(super) rcache_context: AtomicU64,
}

/// Where the parts of a registration lie.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) fields: usize,
    pub(super) access_flags: usize,
    pub(super) size: usize,
}

impl Layout {
    /// A GPU buffer's ID may follow the fields. Then come the access flags and 64 spare bytes.
    fn new(base_class_size: usize, size: usize) -> Option<Self> {
        let access_flags = size.checked_sub(8 + 64)?;
        let between = access_flags.checked_sub(base_class_size + size_of::<Fields>())?;
        matches!(between, 0 | 8).then_some(Self { fields: base_class_size, access_flags, size })
    }
}

/// `opal_class_t`.
#[repr(C)]
struct Class {
    name_parent_construct_destruct: [*const c_void; 4],
    initialized_and_depth: [c_int; 2],
    constructors_and_destructors: [*const c_void; 2],
    size: usize,
}

/// An Open MPI of a version that we know.
pub(super) struct OpenMpi {
    /// It is valid while Open MPI has its caches' framework open, which is when it calls us.
    grdma: NonNull<Component>,
    layout: Layout,
    leave_pinned: NonNull<c_int>,
    leave_pinned_pipeline: NonNull<bool>,
}

// SAFETY: the pointers are to Open MPI's statics.
unsafe impl Send for OpenMpi {}
// SAFETY: Open MPI sets those statics, and makes its caches, while it starts on one thread.
unsafe impl Sync for OpenMpi {}

/// "Open MPI", and its version if there is a component to tell it.
///
/// # Safety
/// `component` is null or one of Open MPI's.
pub(super) unsafe fn name(component: *const Component) -> impl Display {
    // SAFETY: the caller's promise.
    let version = (!component.is_null()).then(|| unsafe { (*component).project_version });
    fmt::from_fn(move |f| match version {
        Some([major, minor, release]) => write!(f, "Open MPI {major}.{minor}.{release}"),
        None => f.write_str("Open MPI"),
    })
}

/// A program that names a variable of libopen-pal has the only copy that is used.
fn variable(opal: Library, name: &CStr) -> Option<NonNull<c_void>> {
    Library::GLOBAL.address(name).or(opal.address(name))
}

impl OpenMpi {
    /// # Safety
    /// `opal` is libopen-pal, and `grdma` is null or its `grdma` component.
    pub(super) unsafe fn recognise(
        opal: Library,
        grdma: *mut Component,
    ) -> Result<Self, &'static str> {
        const CHANGED: &str = "this build's registrations are not laid out as expected";
        let grdma = NonNull::new(grdma).ok_or("Open MPI has not loaded its grdma component")?;
        // SAFETY: the caller's promise.
        let [major, minor, _] = unsafe { (*grdma.as_ptr()).project_version };
        if !KNOWN_SERIES.contains(&[major, minor]) {
            return Err("it does not know this version, only 4.1 and 5.0, so grdma stays");
        }
        let find = |name: &CStr| variable(opal, name).ok_or(CHANGED);
        // SAFETY: in these versions the names are those of classes.
        let size = |class| find(class).map(|class| unsafe { class.cast::<Class>().as_ref().size });
        let sizes =
            (size(c"opal_free_list_item_t_class")?, size(c"mca_rcache_base_registration_t_class")?);
        Ok(Self {
            grdma,
            layout: Layout::new(sizes.0, sizes.1).ok_or(CHANGED)?,
            leave_pinned: find(c"opal_leave_pinned")?.cast(),
            leave_pinned_pipeline: find(c"opal_leave_pinned_pipeline")?.cast(),
        })
    }

    pub(super) fn component(&self) -> *const Component {
        self.grdma.as_ptr()
    }

    pub(super) fn layout(&self) -> Layout {
        self.layout
    }

    pub(super) fn set_cache_maker(&self, maker: CacheMaker) {
        // SAFETY: the component is writable, and has this layout in the versions that we know.
        unsafe { (*self.grdma.as_ptr()).rcache_init = Some(maker) };
    }

    /// A component that was unloaded and loaded again has its own function back.
    pub(super) fn has_cache_maker(&self, grdma: *const Component, maker: CacheMaker) -> bool {
        // SAFETY: the component is the one that Open MPI has just opened.
        let present = || unsafe { (*grdma).rcache_init };
        grdma == self.component() && present().is_some_and(|it| std::ptr::fn_addr_eq(it, maker))
    }

    /// Has Open MPI patch libc now, if it would do so for its first cache. By then a transport has
    /// threads running, and the patch crashes one that is inside the function that it overwrites.
    pub(super) fn patch_early(&self, opal: Library) {
        type Open = unsafe extern "C" fn(framework: *mut c_void, flags: c_int) -> c_int;
        if self.leaves_pinned()
            && let Some(framework) = variable(opal, c"opal_memory_base_framework")
            // SAFETY: that is its type in the versions that we know.
            && let Some(open) = unsafe { opal.optional::<Open>(c"mca_base_framework_open") }
        {
            // SAFETY: Open MPI's own components make this call as they open, and never undo it.
            unsafe { open(framework.as_ptr(), 0) };
        }
    }

    /// Whether registrations may be kept, which `mpi_leave_pinned=0` forbids.
    pub(super) fn leaves_pinned(&self) -> bool {
        // SAFETY: they are variables of these types in a library that stays loaded.
        unsafe { self.leave_pinned.read() != 0 || self.leave_pinned_pipeline.read() }
    }
}
