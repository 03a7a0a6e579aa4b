//! One of Open MPI's transports as a registrar, and the registrations that it fills in.

use super::abi::{self, Fields, Layout, Resources};
use mrcache::{Access, Capabilities, Registrar, RegistrarError, Request};
use std::alloc;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

/// Open MPI's bit for each right.
const RIGHTS: [(i32, Access); 4] = [
    (0x1, Access::LOCAL_WRITE),
    (0x2, Access::REMOTE_READ),
    (0x4, Access::REMOTE_WRITE),
    (0x8, Access::REMOTE_ATOMIC),
];

pub(super) fn rights_of(bits: i32) -> Access {
    let named = RIGHTS.into_iter().filter(|(bit, _)| bits & bit != 0);
    named.fold(Access::LOCAL_READ, |all, (_, right)| all | right)
}

fn bits_of(rights: Access) -> i32 {
    RIGHTS.into_iter().filter(|(_, right)| rights.contains(*right)).map(|(bit, _)| bit).sum()
}

/// Owns a transport's structure, which starts with an `mca_rcache_base_registration_t`.
pub(super) struct Registration(NonNull<u8>);

// SAFETY: Open MPI shares registrations between its threads.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    pub(super) fn as_ptr(&self) -> NonNull<u8> {
        self.0
    }

    /// # Safety
    /// The pointer is from a registration that nothing else owns.
    pub(super) unsafe fn from_ptr(pointer: NonNull<u8>) -> Self {
        Self(pointer)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Transport {
    resources: Resources,
    layout: Layout,
    /// That of a whole registration. It has cache lines of its own, as with `grdma`.
    allocation: alloc::Layout,
    module: *const abi::Module,
}

// SAFETY: the callbacks are only called by threads that have called into the cache, as with `grdma`.
unsafe impl Send for Transport {}
// SAFETY: as above.
unsafe impl Sync for Transport {}

impl Transport {
    /// # Safety
    /// The callbacks work on registrations of this layout until the last one has ended.
    pub(super) unsafe fn new(
        resources: Resources,
        layout: Layout,
        module: *const abi::Module,
    ) -> Option<Self> {
        let size = resources.sizeof_reg.max(layout.size);
        let allocation = alloc::Layout::from_size_align(size, 128).ok()?;
        Some(Self { resources, layout, allocation, module })
    }

    /// The word that a registration has for its cache. It is 0 at first.
    ///
    /// # Safety
    /// The registration is this transport's, and outlives the result.
    pub(super) unsafe fn context<'a>(&self, registration: NonNull<u8>) -> &'a AtomicU64 {
        // SAFETY: the caller's promise.
        unsafe { &(*registration.add(self.layout.fields).cast::<Fields>().as_ptr()).rcache_context }
    }

    pub(super) fn pin(
        &self,
        base: usize,
        len: usize,
        flags: u32,
        rights: Access,
    ) -> Result<Registration, RegistrarError> {
        // SAFETY: the size is not zero.
        let memory = NonNull::new(unsafe { alloc::alloc_zeroed(self.allocation) });
        let memory =
            memory.ok_or(RegistrarError::new(libc::ENOMEM, "no memory for a registration"))?;
        let (rcache, bound) = (self.module, base.wrapping_add(len).wrapping_sub(1));
        let fields = Fields {
            rcache,
            base,
            bound,
            alloc_base: 0,
            ref_count: 1,
            flags,
            rcache_context: 0.into(),
        };
        // SAFETY: the memory is ours and has room for the layout, and the rest is `new`'s promise.
        unsafe {
            memory.add(self.layout.fields).cast().write(fields);
            memory.add(self.layout.access_flags).cast().write(bits_of(rights));
            let status =
                (self.resources.register_mem)(self.resources.reg_data, base, len, memory.as_ptr());
            if status == abi::SUCCESS {
                return Ok(Registration(memory));
            }
            alloc::dealloc(memory.as_ptr(), self.allocation);
            let errno = if status == abi::ERR_OUT_OF_RESOURCE { libc::ENOMEM } else { libc::EIO };
            Err(RegistrarError::new(errno, "Open MPI's transport cannot register"))
        }
    }
}

impl Registrar for Transport {
    type Key = Registration;

    /// The tag holds Open MPI's flags.
    fn register(&self, request: &Request) -> Result<Registration, RegistrarError> {
        let range = request.range();
        self.pin(range.start(), range.len(), request.tag() as u32, request.access())
    }

    /// After a failure the memory is left alone, because the transport may still point to it.
    fn deregister(&self, Registration(memory): Registration) -> Result<(), RegistrarError> {
        // SAFETY: we own the registration, and the rest is `new`'s promise.
        unsafe {
            if (self.resources.deregister_mem)(self.resources.reg_data, memory.as_ptr())
                != abi::SUCCESS
            {
                return Err(RegistrarError::new(
                    libc::EIO,
                    "Open MPI's transport cannot deregister",
                ));
            }
            alloc::dealloc(memory.as_ptr(), self.allocation);
        }
        Ok(())
    }

    /// Transports expect what `grdma` does: rights nest, the device says when it is full, a device
    /// allocation is registered whole, and managed memory is theirs to judge.
    fn capabilities(&self) -> Capabilities {
        Capabilities::new()
            .nested_rights()
            .wide_remote_rights()
            .managed_memory()
            .most_registrations(usize::MAX)
    }
}
