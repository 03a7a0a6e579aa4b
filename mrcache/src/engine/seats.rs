//! Which block is the calling thread's. The thread pointer is the key, because `thread_local!`
//! in a shared library goes through the dynamic loader, which may allocate and lock.

use crate::base::list::address;
use crate::engine::process::Process;
use crate::index::hold::Block;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::{io, ptr};

const SEAT_BITS: u32 = 11;
/// A thread that finds this many seats in a row taken holds its entries by count.
const PROBES: usize = 8;

struct Seat {
    /// A thread pointer, or 0.
    owner: AtomicUsize,
    /// Only the owner uses it.
    block: AtomicPtr<Block>,
}

impl Seat {
    #[inline]
    fn block_of(&self, thread: usize) -> Option<&'static Block> {
        // SAFETY: `Seats::take` stored a block straight after it made this thread the owner.
        (self.owner.load(Relaxed) == thread)
            .then(|| unsafe { self.block.load(Relaxed).as_ref().unwrap_unchecked() })
    }
}

pub(crate) struct Seats([Seat; (1 << SEAT_BITS) + PROBES]);

impl Seats {
    #[inline]
    fn near(&self, thread: usize) -> &[Seat] {
        let first = (thread as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - SEAT_BITS);
        &self.0[first as usize..][..PROBES]
    }

    /// The thread's block, in the usual case that it has its first choice of seat.
    #[inline]
    pub(crate) fn first_choice(&self) -> Option<&'static Block> {
        let thread = thread_pointer();
        self.near(thread)[0].block_of(thread)
    }

    #[inline]
    pub(crate) fn find(&self) -> Option<&'static Block> {
        let thread = thread_pointer();
        self.near(thread).iter().find_map(|seat| seat.block_of(thread))
    }

    /// Seats the calling thread, if a seat is free and `new_block` finds it a block.
    #[cold]
    pub(crate) fn take(
        &self,
        exit: ExitHook,
        new_block: impl FnOnce() -> Option<&'static Block>,
    ) -> Option<&'static Block> {
        let thread = thread_pointer();
        let mut free =
            self.near(thread).iter().filter(|seat| seat.owner.load(Relaxed) == 0).peekable();
        free.peek().filter(|_| exit.arm())?;
        let block = new_block()?;
        match free.find(|seat| seat.owner.compare_exchange(0, thread, Acquire, Relaxed).is_ok()) {
            Some(seat) => seat.block.store(address(block), Relaxed),
            None => block.disown(),
        }
        self.find()
    }

    fn leave(&self) {
        let thread = thread_pointer();
        for seat in self.near(thread) {
            if let Some(block) = seat.block_of(thread) {
                seat.owner.store(0, Release);
                block.disown();
            }
        }
    }
}

/// Not 0, and no other live thread has the same.
#[inline]
pub(crate) fn thread_pointer() -> usize {
    let pointer: usize;
    // SAFETY: each only reads what the platform's ABI sets up for every thread.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => {
                std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
            }
            target_arch = "aarch64" => {
                std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
            }
            _ => { pointer = libc::pthread_self() as usize; }
        }
    }
    pointer
}

/// A pthread key whose destructor gives up the thread's seats. It is never deleted.
#[derive(Clone, Copy)]
pub(crate) struct ExitHook(libc::pthread_key_t);

impl ExitHook {
    pub(crate) fn get() -> io::Result<Self> {
        const NONE: u64 = u64::MAX;
        static KEY: AtomicU64 = AtomicU64::new(NONE);
        extern "C" fn leave_all(_: *mut c_void) {
            Process::peek()
                .into_iter()
                .flat_map(Process::stores)
                .for_each(|store| store.seats.leave());
        }
        if KEY.load(Acquire) == NONE {
            let mut key: libc::pthread_key_t = 0;
            // SAFETY: the destructor stays loaded, and a key that loses the race was never used.
            unsafe {
                match libc::pthread_key_create(&mut key, Some(leave_all)) {
                    0 => {}
                    errno => return Err(io::Error::from_raw_os_error(errno)),
                }
                if KEY.compare_exchange(NONE, key.into(), AcqRel, Acquire).is_err() {
                    libc::pthread_key_delete(key);
                }
            }
        }
        Ok(Self(KEY.load(Acquire) as libc::pthread_key_t))
    }

    fn arm(self) -> bool {
        // SAFETY: the key exists, and its value is never used as a pointer.
        unsafe { libc::pthread_setspecific(self.0, ptr::dangling()) == 0 }
    }
}
