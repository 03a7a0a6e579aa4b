//! The part of `ucm/api/ucm.h` that is the same from UCX 1.13 to 1.22.

use monitor_core::Refusal;
use mrcache_process::Library;
use mrcache_process::heap::{self, NoMemory};
use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;

pub(crate) const MMAP: c_int = 1 << 0;
pub(crate) const MUNMAP: c_int = 1 << 1;
pub(crate) const MREMAP: c_int = 1 << 2;
pub(crate) const SHMAT: c_int = 1 << 3;
pub(crate) const SHMDT: c_int = 1 << 4;
pub(crate) const SBRK: c_int = 1 << 5;
pub(crate) const MADVISE: c_int = 1 << 6;
pub(crate) const BRK: c_int = 1 << 7;

/// The events that stand for one call each. `VM_UNMAPPED` is left out on purpose: it is what
/// `ucm_vm_munmap` raises, so whoever feeds our events to UCX would be fed them back.
const CALLS: c_int = MMAP | MUNMAP | MREMAP | SHMAT | SHMDT | SBRK | MADVISE | BRK;
/// Keeps UCX from patching anything for our sake.
const NO_INSTALL: c_int = 1 << 24;

const ERR_NO_MEMORY: i8 = -4;
const ERR_UNSUPPORTED: i8 = -22;

/// `ucm_event_t`. The event's number says which field is valid.
#[repr(C)]
pub(crate) union Arguments {
    pub(crate) mmap: Mmap,
    pub(crate) munmap: Munmap,
    pub(crate) mremap: Mremap,
    pub(crate) shmat: Shmat,
    pub(crate) shmdt: Address,
    pub(crate) sbrk: Sbrk,
    pub(crate) madvise: Madvise,
    pub(crate) brk: Address,
}

macro_rules! arguments {
    ($($name:ident { $($field:ident: $kind:ty),* })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub(crate) struct $name { $(pub(crate) $field: $kind),* }
    )*};
}

arguments! {
    Mmap { result: usize, addr: usize, len: usize, protection: c_int, flags: c_int }
    Munmap { result: c_int, addr: usize, len: usize }
    Mremap { result: usize, addr: usize, old_len: usize, new_len: usize, flags: c_int }
    Shmat { result: usize }
    Sbrk { result: usize, increment: isize }
    Madvise { result: c_int, addr: usize, len: usize, advice: c_int }
    Address { result: c_int, addr: usize }
}

pub(crate) type Handler = unsafe extern "C" fn(c_int, *const Arguments, *const c_void);

/// UCX makes the call itself at priority 0.
#[derive(Clone, Copy)]
pub(crate) enum Turn {
    Before = c_int::MIN as isize,
    After = c_int::MAX as isize,
}

type SetHandler = unsafe extern "C" fn(c_int, c_int, Handler, *const c_void) -> i8;

/// A libucm that stays loaded.
pub(crate) struct Ucm(SetHandler);

impl Ucm {
    /// The libucm that the program has loaded, privately or not, or has linked in and exports.
    pub(crate) fn find() -> Result<Self, Refusal> {
        let library = Library::loaded(c"libucm.so.0").unwrap_or(Library::GLOBAL);
        // SAFETY: that is its type in the header.
        let set = unsafe { library.optional::<SetHandler>(c"ucm_set_event_handler") };
        set.map(Self).ok_or(Refusal::new("this process has not loaded UCX"))
    }

    /// Tells one libucm from another.
    pub(crate) fn id(&self) -> usize {
        self.0 as usize
    }

    /// Waits until no thread is inside a hooked call.
    ///
    /// # Safety
    ///
    /// `handler` may be called with no context, on any thread, until the process ends.
    pub(crate) unsafe fn add(&self, turn: Turn, handler: Handler) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        match unsafe { (self.0)(CALLS | NO_INSTALL, turn as c_int, handler, std::ptr::null()) } {
            0 => Ok(()),
            ERR_NO_MEMORY => Err(NoMemory.into()),
            ERR_UNSUPPORTED => {
                Err(Refusal::new("UCX reports no memory events: UCX_MEM_EVENTS is off"))
            }
            status => Err(Refusal::new(heap::text(format_args!(
                "UCX refuses a handler for memory events (status {status}); is it older than 1.13?"
            )))),
        }
    }
}

/// The file that holds a function to which this library is linked.
pub(crate) fn file_of(function: usize) -> Option<&'static str> {
    // SAFETY: the structure is valid as zeroes. The name lasts as long as the file stays loaded,
    // which one that we are linked to does.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function as *const c_void, &mut info);
        CStr::from_ptr(NonNull::new(info.dli_fname.cast_mut())?.as_ptr()).to_str().ok()
    }
}
