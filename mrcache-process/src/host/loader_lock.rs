//! Starting a thread without joining a cycle of locks in the dynamic loader.
//!
//! From glibc 2.35 `pthread_create` takes the loader's lock on thread-local storage. `dlopen` and
//! `dlclose` hold that while they wait for the lock on the list of libraries, which
//! `dl_iterate_phdr` holds during its callback. The callback may in turn want a lock of our caller's.
//!
//! The first lock is a recursive mutex. So we take it ourselves, with a bound on the wait, and
//! `pthread_create` then has nothing to wait for. musl holds no lock during such a callback.

use crate::sync::wait_at_most;
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};
use std::time::{Duration, Instant};

/// How long to wait for a loader that is at work.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// For one that waits for a callback, or that has outlasted the last wait.
const SHORT_WAIT: Duration = Duration::from_millis(10);

/// The fields of glibc's `pthread_mutex_t`, as its header gives them for 64-bit processors.
#[repr(C, align(8))]
struct Mutex {
    _state: [AtomicI32; 2],
    owner: AtomicI32,
    _users: AtomicI32,
    kind: AtomicI32,
    /// These stay zero in the loader's.
    rest: [AtomicI32; size_of::<libc::pthread_mutex_t>() / 4 - 5],
}

/// `_dl_load_lock`, `_dl_load_write_lock` and `_dl_load_tls_lock`.
#[repr(C)]
struct Locks {
    loading: Mutex,
    list: Mutex,
    storage: Mutex,
}

static LOCKS: AtomicPtr<Locks> = AtomicPtr::new(null_mut());
/// Whether a tool, such as a sanitizer, stands in front of `pthread_create`. It may call the loader
/// or wait for the new thread, so the lock is then only seen to be free, and is not held.
static IS_INTERPOSED: AtomicBool = AtomicBool::new(false);
/// Whether the last wait was in vain. A load from a slow disk can take minutes, and a fork that runs
/// no handlers can copy the lock while it is held.
static WAS_BUSY: AtomicBool = AtomicBool::new(false);

/// Finds the only three recursive mutexes in a row in the loader's `state`. An older glibc has two.
/// It takes the dynamic loader's lock.
pub(super) fn find(state: NonNull<libc::c_void>) -> Option<()> {
    let object_of = |function: *const ()| Some(describe(function.cast())?.0);
    let is_interposed =
        object_of(libc::pthread_create as _) != object_of(libc::pthread_attr_setstacksize as _);
    IS_INTERPOSED.store(is_interposed, Relaxed);
    let state = state.as_ptr();
    let last = describe(state)?.1.checked_sub(size_of::<Locks>())?;
    // SAFETY: each place is aligned and lies within the state, which is never unmapped.
    let places = (0..=last).step_by(8).map(|at| unsafe { &*state.byte_add(at).cast::<Locks>() });
    let mut found = places.filter(|it| {
        [&it.loading, &it.list, &it.storage].into_iter().all(|mutex| {
            mutex.kind.load(Relaxed) == libc::PTHREAD_MUTEX_RECURSIVE
                && mutex.rest.iter().all(|word| word.load(Relaxed) == 0)
        })
    });
    let locks = found.next().filter(|_| found.next().is_none())?;
    LOCKS.store(std::ptr::from_ref(locks).cast_mut(), Relaxed);
    Some(())
}

/// The start of the object that has `addr`, and the size of the symbol there.
#[cfg(all(target_env = "gnu", target_pointer_width = "64"))]
fn describe(addr: *const libc::c_void) -> Option<(usize, usize)> {
    const RTLD_DL_SYMENT: libc::c_int = 1;
    let (mut info, mut symbol) = (std::mem::MaybeUninit::uninit(), null_mut());
    // SAFETY: the call only looks up, and fills the two values if it succeeds.
    unsafe {
        (libc::dladdr1(addr, info.as_mut_ptr(), &mut symbol, RTLD_DL_SYMENT) != 0).then(|| {
            let size = symbol.cast::<libc::Elf64_Sym>().as_ref().map_or(0, |it| it.st_size);
            (info.assume_init().dli_fbase as usize, size as usize)
        })
    }
}

#[cfg(not(all(target_env = "gnu", target_pointer_width = "64")))]
fn describe(_: *const libc::c_void) -> Option<(usize, usize)> {
    None
}

/// Calls `create` once `pthread_create` will not wait for the loader. `None` if that takes too long.
/// Signals are blocked, so that no handler jumps out with the lock.
pub(super) fn with_lock<T>(create: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: null, or a part of the loader's state.
    let Some(locks) = (unsafe { LOCKS.load(Relaxed).as_ref() }) else { return Some(create()) };
    let mutex = std::ptr::from_ref(&locks.storage).cast_mut().cast();
    let (mut is_ours, mut held_up_since) = (false, None);
    wait_at_most(if WAS_BUSY.load(Relaxed) { SHORT_WAIT } else { LONG_WAIT }, || {
        // SAFETY: it is a mutex, which the loader takes through the same functions.
        is_ours = unsafe { libc::pthread_mutex_trylock(mutex) } == 0;
        let lister = locks.list.owner.load(Relaxed);
        let is_held_up = !is_ours && lister != 0 && lister != locks.storage.owner.load(Relaxed);
        held_up_since = is_held_up.then(|| held_up_since.unwrap_or_else(Instant::now));
        is_ours || held_up_since.is_some_and(|since| since.elapsed() >= SHORT_WAIT)
    });
    WAS_BUSY.store(!is_ours, Relaxed);
    // SAFETY: this thread has the mutex, and lets go of it once.
    let unlock = || unsafe { libc::pthread_mutex_unlock(mutex) };
    is_ours.then(|| match IS_INTERPOSED.load(Relaxed) {
        true => (unlock(), create()).1,
        false => (create(), unlock()).0,
    })
}

/// Whether a thread could not be started only because the dynamic loader was busy.
pub fn is_loader_busy(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EBUSY)
}

/// Repeats `start`, which starts a thread, for as long as the dynamic loader is busy. Not for a request.
pub fn outwait_loader<T>(mut start: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match start() {
            Err(error) if is_loader_busy(&error) => {}
            outcome => return outcome,
        }
    }
}
