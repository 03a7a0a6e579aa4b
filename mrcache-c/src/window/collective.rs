//! Making and freeing windows. Each call first agrees on its arguments, so that a bad one on one
//! rank strands no other.

use super::callbacks::*;
use crate::boundary::args::{Opaque, output, read_struct};
use crate::boundary::codes::MRCACHE_ERR_FORKED;
use crate::boundary::error::{Failure, guard, guard_void};
use crate::boundary::reserve::with_reserve;
use crate::cache::lifecycle::{mrcache_t, share};
use crate::registrar::any::{AnyKey, AnyRegistrar, deregistering};
use mrcache::Access;
use mrcache_process::{generation, heap, is_generation};
use mrcache_window::{DynamicWindow, Error, ErrorKind, FixedWindow, ProcessRead, Windows, agree};
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::time::Duration;

/// Memory that the ranks of a group expose to each other: fixed, or dynamic.
/// In a forked child every call on it but `mrcache_window_drop` gives MRCACHE_ERR_FORKED.
pub struct mrcache_window_t {
    window: Window,
    generation: u64,
}

impl mrcache_window_t {
    pub(super) fn get(&self) -> Result<&Window, Failure> {
        let text = "the window belongs to the process that this one was forked from";
        let is_ours = is_generation(self.generation);
        is_ours.then_some(&self.window).ok_or_else(|| Failure::new(MRCACHE_ERR_FORKED, text))
    }
}

#[expect(clippy::large_enum_variant, reason = "it is only ever in a box")]
pub(super) enum Window {
    Fixed(FixedWindow<AnyRegistrar>),
    Dynamic(DynamicWindow<AnyRegistrar>),
}

/// What to make, once the arguments are known to be good.
enum Plan {
    Create(usize, usize, Access),
    Allocate(usize, Access),
    /// With no callback, it reads with `process_vm_readv`.
    Dynamic(Option<CRead>),
}

fn bad(text: &'static str) -> Error {
    Error::new(ErrorKind::BadArgument, text)
}

fn rights(bits: u32) -> Result<Access, Error> {
    Access::from_bits(bits).ok_or(bad("the access rights have a bit that is no MRCACHE_ACCESS_"))
}

/// # Safety
/// The header's rules.
unsafe fn configure(
    cache: *mut mrcache_t,
    transport: &mrcache_transport_t,
) -> Result<Windows<AnyRegistrar>, Error> {
    // SAFETY: the caller's promise.
    let cache = unsafe { share(cache) }.map_err(|_| bad("`cache` is null"))?;
    let remote_key = transport.remote_key.ok_or(bad("`transport->remote_key` is null"))?;
    let context = Opaque::new(transport.context);
    // SAFETY: the header makes the callback last as long as the window.
    let key = move |key: &AnyKey| unsafe { remote_key(context.get(), key.pointer()) };
    let mut windows = with_reserve(|| Windows::new(cache, key))??;
    if transport.flags & !(MRCACHE_TRANSPORT_OFFSETS | MRCACHE_TRANSPORT_PROCESS_READ) != 0 {
        return Err(bad("`transport->flags` has a bit that is no MRCACHE_TRANSPORT_"));
    }
    if transport.flags & MRCACHE_TRANSPORT_OFFSETS != 0 {
        windows = windows.with_offset_addressing();
    }
    if transport.capacity != 0 {
        windows = windows.with_capacity(transport.capacity as usize);
    }
    if transport.timeout_ms != 0 {
        windows = windows.with_timeout(Duration::from_millis(transport.timeout_ms));
    }
    Ok(windows)
}

/// # Safety
/// The header's rules.
unsafe fn make(
    cache: *mut mrcache_t,
    group: *const mrcache_group_t,
    transport: *const mrcache_transport_t,
    window: *mut *mut mrcache_window_t,
    plan: impl FnOnce(&mrcache_transport_t) -> Result<Plan, Error>,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's promise.
        let (window, group) =
            unsafe { (output(window, "window", null_mut()), &CGroup::new(group)?) };
        let checked = window.map_err(|_| bad("`window` is null")).and_then(|window| {
            // SAFETY: the caller's promise.
            let transport = unsafe { read_struct(transport, "transport") }
                .map_err(|_| bad("`transport` is null, or has a bad struct_size"))?;
            // SAFETY: the caller's promise.
            Ok((window, unsafe { configure(cache, &transport) }?, plan(&transport)?, heap::room()?))
        });
        let (window, windows, plan, room) = agree(group, checked)?;
        let made = match plan {
            Plan::Create(addr, len, access) => {
                Window::Fixed(windows.create(group, addr, len, access)?)
            }
            Plan::Allocate(len, access) => Window::Fixed(windows.allocate(group, len, access)?),
            Plan::Dynamic(Some(read)) => Window::Dynamic(windows.create_dynamic(group, read)?),
            Plan::Dynamic(None) => {
                Window::Dynamic(windows.create_dynamic(group, ProcessRead::connect(group)?)?)
            }
        };
        *window = Box::into_raw(Box::write(
            room,
            mrcache_window_t { window: made, generation: generation() },
        ));
        Ok(())
    })
}

/// Collective: a fixed window over `len` bytes of the caller's at `addr`, registered to the byte.
/// The length may differ from rank to rank, and where it is 0 the address is ignored.
///
/// It succeeds on all ranks, or fails on all with the same code and text, with `*window` null and
/// nothing left pinned. Any bad argument on any rank gives MRCACHE_ERR_BAD_ARGUMENT on all, except
/// a bad `group`, with which this rank cannot tell the others.
///
/// Ownership: `transport` is copied, and its `context` must last as long as the window. The cache
/// may be closed first. Pass the window to `mrcache_window_free` or `mrcache_window_drop`.
/// Threads: any that may call the group. All ranks make their collective calls in the same order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_create(
    cache: *mut mrcache_t,
    group: *const mrcache_group_t,
    transport: *const mrcache_transport_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    window: *mut *mut mrcache_window_t,
) -> c_int {
    let plan = |_: &_| Ok(Plan::Create(addr as usize, len, rights(access)?));
    // SAFETY: the header's rules.
    unsafe { make(cache, group, transport, window, plan) }
}

/// Collective: as `mrcache_window_create`, over new, zeroed, page-aligned memory.
///
/// Ownership and threads: as `mrcache_window_create`. The memory goes with the window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_allocate(
    cache: *mut mrcache_t,
    group: *const mrcache_group_t,
    transport: *const mrcache_transport_t,
    len: usize,
    access: u32,
    window: *mut *mut mrcache_window_t,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe { make(cache, group, transport, window, |_| Ok(Plan::Allocate(len, rights(access)?))) }
}

/// Collective: a dynamic window with no regions yet. It fails as `mrcache_window_create` does.
///
/// Ownership and threads: as `mrcache_window_create`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_create_dynamic(
    cache: *mut mrcache_t,
    group: *const mrcache_group_t,
    transport: *const mrcache_transport_t,
    window: *mut *mut mrcache_window_t,
) -> c_int {
    let plan = |transport: &mrcache_transport_t| {
        let both = MRCACHE_TRANSPORT_PROCESS_READ | MRCACHE_TRANSPORT_OFFSETS;
        if transport.flags & both == both {
            return Err(bad("MRCACHE_TRANSPORT_PROCESS_READ takes virtual addresses, not offsets"));
        }
        if transport.read.is_some() == (transport.flags & MRCACHE_TRANSPORT_PROCESS_READ != 0) {
            return Err(bad("`transport` needs one of `read` and MRCACHE_TRANSPORT_PROCESS_READ"));
        }
        Ok(Plan::Dynamic(CRead::of(transport)))
    };
    // SAFETY: the header's rules.
    unsafe { make(cache, group, transport, window, plan) }
}

/// Collective: waits for every rank, deregisters, and agrees on how that went. Complete your own
/// transfers first.
///
/// Ownership: takes `*window` and sets it to null, also if it then fails. If it fails before that,
/// as on all ranks after a bad argument on any, `*window` is unchanged and stays the caller's.
/// Threads: any that may call the group, once no other call on this window is running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_free(
    window: *mut *mut mrcache_window_t,
    group: *const mrcache_group_t,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (window, group) = unsafe { (window.as_mut(), &CGroup::new(group)?) };
        let window = window.filter(|window| !window.is_null()).ok_or(bad("`window` is null"));
        if let Ok(window) = &window {
            // SAFETY: the header's rules. A child must not call the group.
            unsafe { &***window }.get()?;
        }
        let window = std::mem::replace(agree(group, window)?, null_mut());
        // SAFETY: `make` boxed it, and the caller has given it up.
        deregistering(|| match unsafe { Box::from_raw(window) }.window {
            Window::Fixed(window) => Ok(window.free(group)?),
            Window::Dynamic(window) => Ok(window.free(group)?),
        })
    })
}

/// Releases this rank's part of a window at once, and tells nobody. In a forked child it leaves the
/// parent's registrations and memory alone. Null does nothing.
///
/// Ownership: takes the window.
/// Threads: any, once no other call on this window is running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_drop(window: *mut mrcache_window_t) {
    if !window.is_null() {
        // SAFETY: `make` boxed it, and the caller has given it up.
        deregistering(|| guard_void(|| drop(unsafe { Box::from_raw(window) })));
    }
}

/// Collective, for the caller's own steps: succeeds if `failure` is null on every rank. Otherwise
/// all get MRCACHE_ERR_WINDOW_RANK_FAILED, with the text of the lowest rank that gave one.
///
/// Ownership: nothing is kept.
/// Threads: any that may call the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mrcache_window_agree(
    group: *const mrcache_group_t,
    failure: *const c_char,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (group, text) =
            unsafe { (CGroup::new(group)?, (!failure.is_null()).then(|| CStr::from_ptr(failure))) };
        let text = text.map(|text| heap::text(OsStr::from_bytes(text.to_bytes()).display()));
        // A rank that makes another call takes this vote for the one on its arguments.
        agree(&group, Ok(()))?;
        Ok(agree(&group, text.map_or(Ok(()), |text| Err(Error::new(ErrorKind::Other, text))))?)
    })
}
