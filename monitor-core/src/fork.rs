//! Noticing that this process is the child of a fork.
//!
//! Another thread may have held any lock at the moment of the fork, so a child repairs nothing:
//! it abandons the state that it inherited and builds its own. One page, which the kernel zeroes
//! in the child, holds the process's generation and the counts of event-path readers.

use crate::heap::{self, NoMemory};
use crate::readers::Readers;
use crate::sync::wait_until;
use std::io;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

/// Hits read the generation and events write the counts, so they get separate cache lines.
#[repr(align(128))]
struct OwnLine<T>(T);

/// Aligned to the architecture's largest page. All zeroes, so it lies in anonymous memory.
#[cfg_attr(target_arch = "x86_64", repr(align(4096)))]
#[cfg_attr(not(target_arch = "x86_64"), repr(align(65536)))]
struct WipedPage {
    /// Even, except while [`hold_hits`] is in force.
    generation: OwnLine<AtomicU64>,
    readers: OwnLine<Readers>,
    /// The process that took the generation.
    pid: AtomicU32,
}

// SAFETY: every field is an atomic integer.
static PAGE: WipedPage = unsafe { std::mem::zeroed() };

/// The threads that are inside [`notify`](crate::notify).
#[inline]
pub fn event_readers() -> &'static Readers {
    &PAGE.readers.0
}

/// Arranges for forks to be noticed. An error means that some might not be.
pub fn arm_fork_detection() -> io::Result<()> {
    static ARMED: AtomicBool = AtomicBool::new(false);
    extern "C" fn wipe() {
        // An earlier handler may have used the library, and so have begun the child's own state.
        if PAGE.pid.load(Relaxed) != std::process::id() {
            PAGE.generation.0.store(0, Relaxed);
            PAGE.readers.0.reset();
        }
    }
    if ARMED.load(Acquire) {
        return Ok(());
    }
    let page = (&raw const PAGE).cast_mut().cast();
    // SAFETY: `PAGE` fills whole pages, and is valid when zeroed.
    if unsafe { libc::madvise(page, size_of::<WipedPage>(), libc::MADV_WIPEONFORK) } != 0 {
        let error = io::Error::last_os_error();
        // Before Linux 4.14 the advice does not exist, and the handler has to do.
        if error.raw_os_error() != Some(libc::EINVAL) {
            return Err(error);
        }
    }
    // SAFETY: the handler only stores to atomics. Racing callers add it twice, which is harmless.
    match unsafe { libc::pthread_atfork(None, None, Some(wipe)) } {
        0 => ARMED.store(true, Release),
        errno => return Err(io::Error::from_raw_os_error(errno)),
    }
    Ok(())
}

/// A number, never 0, that no ancestor of this process had. Not for the event path.
pub fn generation() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    // Whoever must know of a failure has called this and checked.
    let _ = arm_fork_detection();
    let current = &PAGE.generation.0;
    if current.load(Relaxed) == 0 {
        PAGE.pid.store(std::process::id(), Relaxed);
        let _ = current.compare_exchange(0, LAST.fetch_add(2, Relaxed) + 2, Relaxed, Relaxed);
    }
    current.load(Relaxed) & !1
}

/// Whether `generation` was taken in this process. One load; safe on the event path.
#[inline]
pub fn is_generation(generation: u64) -> bool {
    PAGE.generation.0.load(Relaxed) & !1 == generation
}

/// As [`is_generation`], and `false` during [`hold_hits`]. What was published during an earlier
/// one is then visible.
#[inline]
pub fn is_generation_at_rest(generation: u64) -> bool {
    PAGE.generation.0.load(Acquire) == generation
}

/// Keeps hits off their quickest path while `deliver` learns of events and publishes them.
/// For the userfaultfd reader alone, so that those hits need not ask it. On the event path.
pub fn hold_hits<T>(deliver: impl FnOnce() -> T) -> T {
    PAGE.generation.0.fetch_or(1, SeqCst);
    let result = deliver();
    PAGE.generation.0.fetch_and(!1, Release);
    result
}

/// Waits, for about a second at most, until [`hold_hits`] is not in force. A call resumes when
/// its event is read, so without this its caller may look before the event is published.
pub fn let_reader_finish() {
    let mut tries = 0..10_000;
    wait_until(|| PAGE.generation.0.load(Acquire) & 1 == 0 || tries.next().is_none());
}

/// Returns once no fork that began before is still copying this process.
///
/// A fork copies pinned pages there and then, one by one, while other threads go on writing to
/// them, and any page of the heap may be pinned. So a child could get a new pointer and the bytes
/// from before its target was written, or an old pointer and the bytes from after its target was
/// freed. Whatever a child may follow therefore has this between those two steps.
pub fn outwait_forks() {
    // SAFETY: asking for address 0 changes nothing. It takes the lock that a fork has throughout.
    unsafe { libc::syscall(libc::SYS_brk, 0_usize) };
}

/// A lock for rare work. It holds its owner's generation, so it is free in a forked child.
#[derive(Default)]
pub struct Turns(AtomicU64);

impl Turns {
    /// Nobody's turn.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Runs `body` while no other thread of this process does.
    pub fn take<T>(&self, body: impl FnOnce() -> T) -> T {
        struct Turn<'a>(&'a AtomicU64);
        impl Drop for Turn<'_> {
            fn drop(&mut self) {
                self.0.store(0, Release);
            }
        }
        let ours = generation();
        wait_until(|| self.0.swap(ours, Acquire) != ours);
        let _turn = Turn(&self.0);
        body()
    }
}

/// A `static` that starts afresh in a forked child. The inherited value is never dropped.
pub struct PerProcess<T> {
    current: AtomicPtr<(u64, T)>,
    shared: PhantomData<T>,
}

impl<T: Sync> PerProcess<T> {
    /// No value yet.
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(null_mut()), shared: PhantomData }
    }

    /// This process's value, if it has one. Safe on the event path.
    pub fn peek(&'static self) -> Option<&'static T> {
        Self::if_ours(self.current.load(Acquire))
    }

    /// This process's value, made on first use.
    pub fn get(&'static self) -> Result<&'static T, NoMemory>
    where
        T: Default,
    {
        self.get_or(|| Ok(T::default()))
    }

    /// As [`get`](Self::get). Racing callers may each `make` a value, and all but one are dropped.
    pub fn get_or(
        &'static self,
        make: impl Fn() -> Result<T, NoMemory>,
    ) -> Result<&'static T, NoMemory> {
        loop {
            let seen = self.current.load(Acquire);
            if let Some(value) = Self::if_ours(seen) {
                return Ok(value);
            }
            let fresh = heap::publish(heap::boxed((generation(), make()?))?);
            if self.current.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: our own box, which was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn if_ours(published: *const (u64, T)) -> Option<&'static T> {
        // SAFETY: null, or a box that is never freed.
        let (generation, value) = unsafe { published.as_ref() }?;
        is_generation(*generation).then_some(value)
    }
}
