//! Finding out how much stack is left, and running a function on another one, with glibc.
#![cfg(all(
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "powerpc64"),
))]

use monitor_range::page_size;
use std::mem::{MaybeUninit, transmute};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;

/// With this much left, the caller's own stack will do.
const ENOUGH: usize = 128 << 10;
/// The size of a mapped stack, with its guard page below and two contexts above.
const MAPPED: usize = 1 << 20;

#[inline(never)]
pub(super) fn run_with_room(work: &mut dyn FnMut()) {
    let here = (&raw const work).addr();
    match room_below(here).is_none_or(|room| room < ENOUGH).then(Stack::map).flatten() {
        Some(stack) => stack.run(work),
        None => work(),
    }
}

/// How far the calling thread's own stack can grow from `here`, if `here` is on it.
fn room_below(here: usize) -> Option<usize> {
    // SAFETY: each structure is filled in by the call before the one that reads it.
    unsafe {
        // For the main thread glibc would read the list of mappings, which itself takes much stack.
        if libc::syscall(libc::SYS_gettid) == libc::getpid().into() {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            libc::getrlimit(libc::RLIMIT_STACK, &mut limit);
            // The kernel puts the program's name at the top of the first stack.
            let used = (libc::getauxval(libc::AT_EXECFN) as usize).checked_sub(here)?;
            return (limit.rlim_cur.min(1 << 30) as usize).checked_sub(used);
        }
        let (mut attributes, mut bottom, mut size) = (MaybeUninit::uninit(), null_mut(), 0);
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
        here.checked_sub(bottom.addr()).filter(|room| *room < size)
    }
}

struct Stack(*mut u8);

impl Stack {
    fn map() -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        // SAFETY: the mapping is new, and only its own first page is protected.
        unsafe {
            let start =
                libc::mmap(null_mut(), MAPPED, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            let stack = (start != libc::MAP_FAILED).then(|| Self(start.cast()))?;
            libc::mprotect(start, page_size(), libc::PROT_NONE);
            Some(stack)
        }
    }

    fn run(self, work: &mut dyn FnMut()) {
        extern "C" fn enter(body: &mut &mut dyn FnMut()) {
            body();
        }
        // glibc's context is larger than the structure of that name in the `libc` crate may be.
        const CONTEXT: usize = 8 << 10;
        let [away, back] = [2, 1].map(|nth| self.0.wrapping_add(MAPPED - nth * CONTEXT).cast());
        // A panic cannot unwind from one stack to the other.
        let mut outcome = None;
        let mut body: &mut dyn FnMut() =
            &mut || outcome = Some(catch_unwind(AssertUnwindSafe(&mut *work)));
        // SAFETY: the contexts and the stack are separate parts of our mapping. On these processors
        // glibc passes a pointer as the function's argument, and `body` outlives the call.
        unsafe {
            if libc::getcontext(away) == 0 {
                (*away).uc_stack.ss_sp = self.0.cast();
                (*away).uc_stack.ss_size = MAPPED - 2 * CONTEXT;
                (*away).uc_link = back;
                let enter = transmute::<*const (), extern "C" fn()>(enter as _);
                libc::makecontext(away, enter, 1, &raw mut body);
                libc::swapcontext(back, away);
            }
        }
        match outcome {
            Some(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            None => work(), // The process may not set its signal mask, which a switch does.
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing runs on it any more.
        unsafe { libc::munmap(self.0.cast(), MAPPED) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::hint::black_box;

    #[inline(never)]
    fn use_much_stack() {
        black_box(&mut [1_u8; 100 << 10]);
    }

    #[test]
    fn a_small_thread_gets_another_stack_and_a_panic_comes_back_from_it() {
        let small = std::thread::Builder::new().stack_size(48 << 10).spawn(|| {
            run_with_room(&mut use_much_stack);
            run_with_room(&mut || resume_unwind(Box::new(7)));
        });
        assert_eq!(small.unwrap().join().unwrap_err().downcast_ref(), Some(&7));
    }

    #[test]
    fn a_large_thread_stays_on_its_own_stack() {
        let mut room = None;
        run_with_room(&mut || {
            let local = 0;
            room = room_below(black_box(&raw const local).addr());
        });
        assert!(room.is_some_and(|room| room > ENOUGH));
    }
}
