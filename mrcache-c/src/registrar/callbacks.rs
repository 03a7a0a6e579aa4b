//! A registrar written in C.

use super::any::{AnyKey, after_all_calls};
use crate::boundary::args::{Growable, null, read_struct};
use crate::boundary::codes::MRCACHE_ERR_BAD_ARGUMENT;
use crate::boundary::error::Failure;
use crate::boundary::sanitizer::call_program;
use crate::location::{MRCACHE_MEMORY_MANAGED, kind_and_device};
use mrcache::{Capabilities, Registrar, RegistrarError, Request};
use mrcache_process::heap;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The local device may read. Every registration allows this.
pub const MRCACHE_ACCESS_LOCAL_READ: u32 = 0;
/// The local device may write.
pub const MRCACHE_ACCESS_LOCAL_WRITE: u32 = 1;
/// A peer may write.
pub const MRCACHE_ACCESS_REMOTE_WRITE: u32 = 2;
/// A peer may read.
pub const MRCACHE_ACCESS_REMOTE_READ: u32 = 4;
/// A peer may use atomic operations.
pub const MRCACHE_ACCESS_REMOTE_ATOMIC: u32 = 8;

/// In a request's `flags`: `dmabuf_fd` and `dmabuf_offset` are set.
pub const MRCACHE_REQUEST_DMABUF: u32 = 1;

/// In a registrar's `flags`: a registration can do all that one with fewer rights can. This makes
/// `rights=any` the default.
pub const MRCACHE_REGISTRAR_NESTED_RIGHTS: u32 = 1;
/// In a registrar's `flags`: it may be called from a fork handler, because none of its locks is
/// held across a `fork`. This makes `fork=unpin` the default.
pub const MRCACHE_REGISTRAR_UNPIN_AT_FORK: u32 = 2;
/// In a registrar's `flags`: `reg` makes each page of host memory resident, as it does without
/// on-demand paging. Untouched memory is then backed with huge pages from the first miss on.
pub const MRCACHE_REGISTRAR_PINS_PAGES: u32 = 4;
/// In a registrar's `flags`: a peer that gets the key for a part of a device allocation may reach
/// all of it. This makes `whole_allocations=on` the default.
pub const MRCACHE_REGISTRAR_WIDE_REMOTE_RIGHTS: u32 = 8;
/// In a registrar's `flags`: its registrations follow managed memory as that migrates, by on-demand
/// paging for example. Such memory is then cached, and no longer refused.
pub const MRCACHE_REGISTRAR_MANAGED_MEMORY: u32 = 16;
/// In a registrar's `flags`: whenever `reg` is given a dma-buf, it registers that or fails. It never
/// falls back on the address. Only then does one registration take in a whole run of mappings.
pub const MRCACHE_REGISTRAR_USES_DMABUF: u32 = 32;
/// In a registrar's `flags`: keys must start and end with the buffer. The cache then rounds and
/// merges nothing, and still keeps the registrations. A request that names a remote right is served
/// only by a registration of exactly its bytes, or by a pool. Any other may lie inside an earlier one.
pub const MRCACHE_REGISTRAR_EXACT_RANGES: u32 = 64;

/// Each flag that is a capability, and how it is declared.
type Declare = fn(Capabilities) -> Capabilities;
const CAPABILITIES: [(u32, Declare); 6] = [
    (MRCACHE_REGISTRAR_NESTED_RIGHTS, Capabilities::nested_rights),
    (MRCACHE_REGISTRAR_UNPIN_AT_FORK, Capabilities::unpin_at_fork),
    (MRCACHE_REGISTRAR_PINS_PAGES, Capabilities::pins_pages),
    (MRCACHE_REGISTRAR_WIDE_REMOTE_RIGHTS, Capabilities::wide_remote_rights),
    (MRCACHE_REGISTRAR_MANAGED_MEMORY, Capabilities::managed_memory),
    (MRCACHE_REGISTRAR_EXACT_RANGES, Capabilities::exact_ranges),
];

/// What a registrar is asked to register. It lasts until the callback returns.
#[repr(C)]
pub struct mrcache_request_t {
    /// The library's size of this struct, which may grow.
    pub struct_size: usize,
    /// The first byte. A cached registration has whole pages, or on a device the whole allocation,
    /// unless `reg` has just refused those or the caller has brought a dma-buf.
    pub addr: *mut c_void,
    /// The number of bytes.
    pub len: usize,
    /// MRCACHE_ACCESS_ bits: the caller's, and under `rights=any` perhaps those of an entry that it
    /// replaces.
    pub access: u32,
    /// MRCACHE_REQUEST_ bits. Ignore those that you do not know.
    pub flags: u32,
    /// An MRCACHE_MEMORY_ kind.
    pub kind: u32,
    /// The driver's ordinal of the device, or -1 for host memory.
    pub device: i32,
    /// The caller's dma-buf, or else device memory as one. It is -1 if there is none, and in
    /// `retired`. The library closes it when `reg` returns.
    pub dmabuf_fd: c_int,
    /// Where `addr` lies in the dma-buf.
    pub dmabuf_offset: u64,
    /// The caller's tag, or 0.
    pub tag: u64,
    /// The caller's argument, or null. It is null in `retired`.
    pub argument: *mut c_void,
}

impl From<&Request> for mrcache_request_t {
    fn from(request: &Request) -> Self {
        let (kind, device) = kind_and_device(request.location());
        Self {
            struct_size: size_of::<Self>(),
            addr: request.range().start() as *mut c_void,
            len: request.range().len(),
            access: request.access().bits(),
            flags: 0,
            kind,
            device,
            dmabuf_fd: -1,
            dmabuf_offset: 0,
            tag: request.tag(),
            argument: request.argument() as *mut c_void,
        }
    }
}

/// Makes and undoes registrations.
///
/// The callbacks run on any thread that calls the library, and on the cache's background thread,
/// several at once, and never under a lock of the library. They may allocate, unmap and call the
/// cache. A call to this cache or a release may deregister, so make none while holding a lock that
/// `dereg` or `retired` takes. Calls to other caches never come here.
///
/// The last fields declare what only the registrar knows. Zero declares nothing.
///
/// In a forked child `reg` is called with the same `context`. What the child inherited is never
/// deregistered or destroyed there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mrcache_registrar_t {
    /// `sizeof` this struct. It may end after any field from `dereg` on.
    pub struct_size: usize,
    /// Passed to each callback.
    pub context: *mut c_void,
    /// Registers the request, and sets `*key` to any value. Returns 0, or `-errno` with nothing
    /// pinned. After ENOMEM, EAGAIN, ENOBUFS, ENOSPC or EDQUOT the cache evicts and tries again.
    /// The last two say that the slots are this registrar's own, so that no other cache is asked.
    pub reg: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            request: *const mrcache_request_t,
            key: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Undoes a registration that no handle holds. Returns 0 or `-errno`, and is not tried again.
    pub dereg: Option<unsafe extern "C" fn(context: *mut c_void, key: *mut c_void) -> c_int>,
    /// Optional. The last call: the cache is closed, and all is deregistered.
    pub destroy: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Optional. Says, once and before `dereg`, that a cached registration will serve no new
    /// request. Handles may still hold it. This is the moment to tell peers who have its key.
    pub retired: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *mut c_void,
            request: *const mrcache_request_t,
        ),
    >,
    /// A power of two at whose multiples registrations should start and end. The cache rounds
    /// requests out to it, and falls back on less only if `reg` refuses that.
    pub alignment: usize,
    /// `reg` is never asked for more bytes. A longer request gives MRCACHE_ERR_TOO_LARGE.
    pub largest_registration: usize,
    /// How many registrations the device has room for. It is the default of `max_entries`.
    pub most_registrations: usize,
    /// How many times the kernel charges each registration to RLIMIT_MEMLOCK: once for each
    /// protection domain. The default of `max_bytes` allows for that.
    pub lock_charges: u32,
    /// MRCACHE_REGISTRAR_ bits.
    pub flags: u32,
}

// SAFETY: a size, pointers that may be null, and integers that fill whole words.
unsafe impl Growable for mrcache_registrar_t {
    const MIN_SIZE: usize = offset_of!(Self, destroy);
}

pub(crate) struct Callbacks {
    table: mrcache_registrar_t,
    /// Until the cache has opened, the context is the caller's to destroy.
    owns_context: AtomicBool,
    /// Whether the last device memory had no dma-buf, and so could only be pinned by its address.
    lacks_dmabuf: AtomicBool,
    /// Whether it uses the dma-bufs that it gets, and has got one each time.
    uses_only_dmabufs: AtomicBool,
}

// SAFETY: the header requires callbacks that work on any thread, several at once.
unsafe impl Send for Callbacks {}
// SAFETY: as above.
unsafe impl Sync for Callbacks {}

impl Callbacks {
    /// # Safety
    /// `table` is null, or a registrar that keeps the header's rules.
    pub(crate) unsafe fn new(table: *const mrcache_registrar_t) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let table = unsafe { read_struct(table, "registrar") }?;
        table.reg.ok_or_else(|| null("registrar->reg"))?;
        table.dereg.ok_or_else(|| null("registrar->dereg"))?;
        let known = CAPABILITIES.iter().fold(MRCACHE_REGISTRAR_USES_DMABUF, |all, it| all | it.0);
        if table.flags & !known != 0 {
            let text = format_args!(
                "the flags {:#x} have a bit that is no MRCACHE_REGISTRAR_",
                table.flags
            );
            return Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
        }
        let uses_only_dmabufs = (table.flags & MRCACHE_REGISTRAR_USES_DMABUF != 0).into();
        Ok(Self {
            table,
            owns_context: false.into(),
            lacks_dmabuf: false.into(),
            uses_only_dmabufs,
        })
    }

    pub(crate) fn adopt_context(&self) {
        self.owns_context.store(true, Relaxed);
    }
}

fn check(status: c_int) -> Result<(), RegistrarError> {
    match status {
        0 => Ok(()),
        _ => Err(RegistrarError::new(status, "")),
    }
}

impl Registrar for Callbacks {
    type Key = AnyKey;

    fn register(&self, request: &Request) -> Result<AnyKey, RegistrarError> {
        let reg = self.table.reg.expect("`new` has checked");
        let mut asked = mrcache_request_t::from(request);
        let is_on_device = asked.device >= 0 && asked.kind != MRCACHE_MEMORY_MANAGED;
        let dmabuf = (is_on_device || request.has_dmabuf()).then(|| request.export_dmabuf());
        if let Some(exported) = &dmabuf {
            self.lacks_dmabuf.store(exported.is_err(), Relaxed);
            self.uses_only_dmabufs.fetch_and(exported.is_ok(), Relaxed);
        }
        match &dmabuf {
            Some(Ok(dmabuf)) => {
                asked.flags |= MRCACHE_REQUEST_DMABUF;
                (asked.dmabuf_fd, asked.dmabuf_offset) = (dmabuf.fd.as_raw_fd(), dmabuf.offset);
            }
            Some(Err(why)) if request.has_dmabuf() => {
                return Err(RegistrarError::new(libc::EMFILE, heap::text(why)));
            }
            Some(Err(why)) => mrcache_log::debug!(range = %request.range(), %why, "no dma-buf"),
            None => {}
        }
        let mut key = null_mut();
        // SAFETY: the promise made to `new`.
        check(call_program(|| unsafe { reg(self.table.context, &asked, &mut key) }))?;
        Ok(AnyKey::bare(key))
    }

    fn deregister(&self, key: AnyKey) -> Result<(), RegistrarError> {
        let dereg = self.table.dereg.expect("`new` has checked");
        // SAFETY: the promise made to `new`.
        check(call_program(|| unsafe { dereg(self.table.context, key.pointer()) }))
    }

    fn capabilities(&self) -> Capabilities {
        let declared = Capabilities::new()
            .alignment(self.table.alignment)
            .largest_registration(self.table.largest_registration)
            .most_registrations(self.table.most_registrations)
            .lock_charges(self.table.lock_charges as usize);
        let flagged = CAPABILITIES.iter().filter(|(flag, _)| self.table.flags & flag != 0);
        flagged.fold(declared, |declared, (_, declare)| declare(declared))
    }

    fn uses_only_dmabufs(&self) -> bool {
        self.uses_only_dmabufs.load(Relaxed)
    }

    fn locks_device_memory(&self) -> bool {
        self.lacks_dmabuf.load(Relaxed)
    }

    fn retired(&self, key: &AnyKey, request: &Request) {
        if let Some(retired) = self.table.retired {
            // SAFETY: the promise made to `new`.
            call_program(|| unsafe { retired(self.table.context, key.pointer(), &request.into()) });
        }
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        if let Some(destroy) = self.table.destroy.filter(|_| *self.owns_context.get_mut()) {
            after_all_calls();
            // SAFETY: the promise made to `new`.
            call_program(|| unsafe { destroy(self.table.context) });
        }
    }
}
