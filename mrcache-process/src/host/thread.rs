//! The library's own threads, which cost their host as little as a thread can.
//!
//! They block all signals, do not keep the process alive, and can fail to start without aborting
//! it. Their stacks have a set size. They neither allocate nor free for themselves, because glibc
//! may then give a thread an arena, which takes 64 MiB of address space.

use super::bare_clone;
use super::glibc::{Absence, stack_overhead};
use super::jumps::without_signals;
use super::loader_lock;
use super::resident::keep_library_loaded;
use crate::fork::{generation, is_generation};
use crate::os::heap;
use std::ffi::{CStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

/// The stack of a thread that calls registrars and drivers.
const STACK: usize = 4 << 20;

/// Starts a thread for a monitor, which may run until the process ends.
///
/// The thread blocks all signals, and has 4 MiB of stack. It does not keep the process alive once
/// the program's own threads have ended, and `dlclose` no longer unloads this library. `name` has at
/// most 15 bytes. It takes the dynamic loader's lock, unless a cache has been opened before.
/// Otherwise it waits at most a second for another thread's `dlopen`, and then fails with `EBUSY`.
pub fn spawn_thread(name: &'static CStr, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    keep_library_loaded()?;
    Thread::spawn(name, body).map(Thread::detach)
}

/// Runs `body` where the thread cannot be cancelled. Cancelling a thread unwinds it, which Rust
/// does not allow for, and which would leave forks held off.
pub fn uncancellable<T>(body: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    let mut old = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old);
    let result = body();
    pthread_setcancelstate(old, &mut 0);
    result
}

/// A running thread. It must be joined or detached, or else run until the process ends.
pub struct Thread {
    id: usize,
    /// What the thread starts from. It is ours to free, once the thread has taken its body out.
    start: *mut (dyn Send + 'static),
}

// SAFETY: the pointer is only ever freed, by the one owner.
unsafe impl Send for Thread {}
// SAFETY: as above.
unsafe impl Sync for Thread {}

struct Start<F> {
    name: &'static CStr,
    /// The thread takes it out.
    body: ManuallyDrop<F>,
    absence: Absence,
    generation: u64,
}

impl Thread {
    /// Starts a thread, also inside a request. `name` has at most 15 bytes. `keep_library_loaded`
    /// has been called. It may fail because [the loader is busy](crate::is_loader_busy).
    pub fn spawn(name: &'static CStr, body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Self::spawn_with_stack(name, STACK, body)
    }

    /// As [`spawn`](Self::spawn), with `stack` bytes for the body's frames.
    pub fn spawn_with_stack<F: FnOnce() + Send + 'static>(
        name: &'static CStr,
        stack: usize,
        body: F,
    ) -> io::Result<Self> {
        let (room, absence) = (heap::room()?, Absence::new());
        let start =
            Start { name, body: ManuallyDrop::new(body), absence, generation: generation() };
        let start = Box::into_raw(Box::write(room, start));
        match without_signals(|blocked| {
            // SAFETY: `run` takes such a box. The new thread inherits the mask.
            let create = || unsafe { create(stack, run::<F>, start.cast()) };
            blocked.and_then(|()| loader_lock::with_lock(create).unwrap_or(Err(libc::EBUSY)))
        }) {
            Ok(id) => {
                absence.begin();
                count_in_bare_clone();
                Ok(Self { id, start })
            }
            Err(errno) => {
                // SAFETY: no thread was created, so the box and its body are still ours.
                drop(ManuallyDrop::into_inner(unsafe { Box::from_raw(start) }.body));
                Err(io::Error::from_raw_os_error(errno))
            }
        }
    }

    /// Runs `body` on a new thread with `stack` bytes for its frames, and waits for it.
    pub fn run<T: Send>(
        name: &'static CStr,
        stack: usize,
        body: impl FnOnce() -> T + Send,
    ) -> io::Result<T> {
        let (mut body, mut result) = (Some(body), None);
        let run: &mut (dyn FnMut() + Send) = &mut || result = body.take().map(|body| body());
        // SAFETY: the thread is joined below, and neither a signal nor a cancellation cuts that short.
        let run: &'static mut (dyn FnMut() + Send) = unsafe { std::mem::transmute(run) };
        without_signals(|blocked| {
            blocked.map_err(io::Error::from_raw_os_error)?;
            Self::spawn_with_stack(name, stack, run).map(|thread| uncancellable(|| thread.join()))
        })?;
        result.ok_or(io::ErrorKind::Other.into())
    }

    /// Whether the caller is this thread.
    pub fn is_current(&self) -> bool {
        // SAFETY: no preconditions.
        unsafe { libc::pthread_self() as usize == self.id }
    }

    /// Waits for the thread to end; the thread itself only detaches. Not for a forked child.
    pub fn join(self) {
        let id = self.id as libc::pthread_t;
        // SAFETY: the thread has been neither joined nor detached, as this consumes it. It has
        // ended or is the caller, so either way it has finished with the box.
        unsafe {
            if self.is_current() {
                libc::pthread_detach(id);
            } else {
                libc::pthread_join(id, ptr::null_mut());
            }
            drop(Box::from_raw(self.start));
        }
    }

    /// Lets the thread end by itself. The few bytes that it started from are not freed.
    pub fn detach(self) {
        // SAFETY: the thread has been neither joined nor detached, as this consumes it.
        unsafe { libc::pthread_detach(self.id as libc::pthread_t) };
    }
}

fn count_in_bare_clone() {
    let Some(threads) = bare_clone::thread_has_started() else { return };
    match Thread::spawn_with_stack(c"mrcache-exit", 64 << 10, || threads.watch()) {
        Ok(thread) => thread.detach(),
        Err(_) => threads.leave_unwatched(),
    }
}

extern "C" fn run<F: FnOnce()>(start: *mut c_void) -> *mut c_void {
    // SAFETY: the box is there until this thread has ended, or until its body frees it. The body
    // is taken out only here.
    let (name, absence, generation, body) = unsafe {
        let start = &*start.cast::<Start<F>>();
        (start.name, start.absence, start.generation, ptr::read(&*start.body))
    };
    // SAFETY: the name is a C string.
    unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
    drop(catch_unwind(AssertUnwindSafe(body)));
    // In a child that the body has forked, glibc has counted this thread afresh.
    if is_generation(generation) {
        bare_clone::thread_is_ending();
        absence.end();
    }
    ptr::null_mut()
}

/// # Safety
/// `run` may be called with `argument` on another thread.
unsafe fn create(
    stack: usize,
    run: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: *mut c_void,
) -> Result<usize, c_int> {
    let (mut attributes, mut id) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: each value is initialised by the call before the one that reads it.
    unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, stack + stack_overhead());
        let errno = libc::pthread_create(id.as_mut_ptr(), attributes, run, argument);
        libc::pthread_attr_destroy(attributes);
        if errno == 0 { Ok(id.assume_init() as usize) } else { Err(errno) }
    }
}
