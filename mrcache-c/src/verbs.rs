//! Caches on a protection domain of libibverbs.

use crate::boundary::args::{Growable, Opaque, null, output, read_struct};
use crate::boundary::codes::{MRCACHE_ERR_BAD_ARGUMENT, MRCACHE_ERR_INTERNAL, Meaning};
use crate::boundary::error::{Failure, guard};
use crate::cache::handle::{Handle, borrow_handle, mrcache_handle_t};
use crate::cache::lifecycle::{mrcache_t, open};
use crate::registrar::any::AnyRegistrar;
use mrcache_process::heap::NoMemory;
use std::array::from_fn;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::slice;
use verbs_reg::{Domain, Error, Key, Region, Verbs};

/// libibverbs cannot be loaded.
pub const MRCACHE_ERR_VERBS_NO_LIBRARY: c_int = -100;
/// libibverbs is too old for what was asked.
pub const MRCACHE_ERR_VERBS_TOO_OLD: c_int = -101;
/// The handle is from a cache that was not opened on a protection domain.
pub const MRCACHE_ERR_VERBS_FOREIGN_HANDLE: c_int = -102;

/// This module's codes, which run from -100 to -199.
pub(crate) const MEANINGS: &[Meaning] = &[
    (MRCACHE_ERR_VERBS_NO_LIBRARY, c"no libibverbs"),
    (MRCACHE_ERR_VERBS_TOO_OLD, c"libibverbs too old"),
    (MRCACHE_ERR_VERBS_FOREIGN_HANDLE, c"not a verbs handle"),
];

/// Lets the NIC reorder its accesses to memory. Then only a completion shows that data has arrived.
pub const MRCACHE_VERBS_RELAXED_ORDERING: u32 = 1;

/// A protection domain, as in <infiniband/verbs.h>.
pub struct ibv_pd(());

/// A memory region, as in <infiniband/verbs.h>.
pub struct ibv_mr(());

/// How `mrcache_verbs_open_with` is to register.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct mrcache_verbs_t {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The domains, usually one for each NIC. A request is registered with all or with none.
    pub pds: *const *mut ibv_pd,
    /// How many there are, from 1 to 64.
    pub pd_count: u32,
    /// MRCACHE_VERBS_ bits.
    pub flags: u32,
    /// Optional. Says once, before it is deregistered, that a cached registration with a remote
    /// right has retired: the moment to tell peers. `rkeys` has one for each domain. It runs on the
    /// background thread or inside a call to the library, never inside `free` or `munmap`.
    pub retired: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            addr: *mut c_void,
            len: usize,
            rkeys: *const u32,
        ),
    >,
    /// Passed to `retired`.
    pub context: *mut c_void,
}

// SAFETY: a size, pointers that may be null, and two integers that fill a word.
unsafe impl Growable for mrcache_verbs_t {
    const MIN_SIZE: usize = std::mem::offset_of!(Self, context) + size_of::<usize>();
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::NullDomain => return null("pd"),
            Error::NoLibrary { .. } => MRCACHE_ERR_VERBS_NO_LIBRARY,
            Error::NoRelaxedOrdering => MRCACHE_ERR_VERBS_TOO_OLD,
            Error::OutOfMemory => return NoMemory.into(),
            // The others come from opening a device, which the caller has done.
            _ => MRCACHE_ERR_INTERNAL,
        };
        Self::new(code, error)
    }
}

/// A retirement's keys must fit the stack, because its notice cannot be allowed to fail.
const MAX_DOMAINS: usize = 64;

fn wrap(verbs: Verbs) -> Result<AnyRegistrar, NoMemory> {
    AnyRegistrar::wrap(verbs, Key::as_raw)
}

/// # Safety
/// The fields are as `mrcache_verbs_open_with` requires.
unsafe fn registrar(setup: mrcache_verbs_t) -> Result<Verbs, Failure> {
    if setup.pds.is_null() {
        return Err(null("pds"));
    }
    if setup.pd_count as usize > MAX_DOMAINS {
        let text = format_args!("`pd_count` is {}; the most is {MAX_DOMAINS}", setup.pd_count);
        return Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
    }
    // SAFETY: the caller's promise.
    let pds = unsafe { slice::from_raw_parts(setup.pds, setup.pd_count as usize) };
    // SAFETY: the caller's promise.
    let mut domains = pds.iter().map(|pd| unsafe { Domain::from_raw(pd.cast()) });
    let none = || Failure::new(MRCACHE_ERR_BAD_ARGUMENT, "`pd_count` is zero");
    let mut verbs = Verbs::new(domains.next().ok_or_else(none)??);
    for domain in domains {
        verbs = verbs.with_domain(domain?)?;
    }
    verbs = match setup.flags {
        0 => verbs,
        MRCACHE_VERBS_RELAXED_ORDERING => verbs.with_relaxed_ordering()?,
        flags => {
            let text = format_args!("the flags {flags:#x} have a bit that is no MRCACHE_VERBS_");
            return Err(Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text));
        }
    };
    let Some(retired) = setup.retired else { return Ok(verbs) };
    let context = Opaque::new(setup.context);
    Ok(verbs.on_retire(move |key, request| {
        let rkeys: [u32; MAX_DOMAINS] = from_fn(|index| key.region(index).map_or(0, Region::rkey));
        let range = request.range();
        // SAFETY: the caller gave the function for this, with its context.
        unsafe { retired(context.get(), range.start() as _, range.len(), rkeys.as_ptr()) };
    })?)
}

#[inline]
fn region(handle: &Handle, domain: u32) -> Result<&Region, Failure> {
    let key = handle.key().downcast::<Key>().ok_or_else(|| {
        let text = "the handle's cache was not opened on a protection domain";
        Failure::new(MRCACHE_ERR_VERBS_FOREIGN_HANDLE, text)
    })?;
    key.region(domain as usize).ok_or_else(|| {
        let text = format_args!("the handle's cache has no domain at index {domain}");
        Failure::new(MRCACHE_ERR_BAD_ARGUMENT, text)
    })
}

/// As `mrcache_open`, for a cache that registers with `pd`. On its handles `mrcache_key` returns
/// the `struct ibv_mr *`, which has the lkey and the rkey. Regions take virtual addresses.
///
/// Ownership: `pd` stays the caller's, to be freed once the cache is closed and its last handle
/// released. It must come from the shared libibverbs.so.1, and from this process, not its parent.
/// Threads: as `mrcache_open`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_verbs_open(
    pd: *mut ibv_pd,
    options: *const c_char,
    cache: *mut *mut mrcache_t,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let cache = output(cache, "cache", null_mut())?;
        *cache = open(wrap(Verbs::new(Domain::from_raw(pd.cast())?))?, options)?;
        Ok(())
    })
}

/// As `mrcache_verbs_open`, with several domains, relaxed ordering or a notice of retirements.
/// `mrcache_key` returns the region in the first domain.
///
/// Ownership: the struct and the array are copied. The domains and `context` must last until the
/// cache is closed and its last handle released.
/// Threads: as `mrcache_open`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_verbs_open_with(
    verbs: *const mrcache_verbs_t,
    options: *const c_char,
    cache: *mut *mut mrcache_t,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let cache = output(cache, "cache", null_mut())?;
        *cache = open(wrap(registrar(read_struct(verbs, "verbs")?)?)?, options)?;
        Ok(())
    })
}

/// Reads a handle's keys in the domain at index `domain`, which is 0 for `mrcache_verbs_open`.
/// Either of `lkey` and `rkey` may be null. On failure neither is written.
///
/// Ownership: the keys work at least until the handle is released.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_verbs_keys(
    handle: *const mrcache_handle_t,
    domain: u32,
    lkey: *mut u32,
    rkey: *mut u32,
) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let handle = borrow_handle(handle)?;
        let region = region(&handle, domain)?;
        for (place, key) in [(lkey, region.lkey()), (rkey, region.rkey())] {
            if !place.is_null() {
                place.write(key);
            }
        }
        Ok(())
    })
}

/// Gets a handle's region in the domain at index `domain`. On failure `*mr` is null.
///
/// Ownership: the cache's, and valid until the handle is released. Never deregister it.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_verbs_mr(
    handle: *const mrcache_handle_t,
    domain: u32,
    mr: *mut *mut ibv_mr,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (mr, handle) = unsafe { (output(mr, "mr", null_mut())?, borrow_handle(handle)?) };
        *mr = region(&handle, domain)?.as_raw().cast();
        Ok(())
    })
}
