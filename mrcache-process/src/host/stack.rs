//! Room for the rare work that needs more stack than a small thread or a coroutine has.
//!
//! Opening a cache reads the program's code, and may run the dynamic loader and other libraries'
//! constructors, whose needs we cannot bound. Where the caller's stack is short, or is not its
//! thread's own, such work runs on a stack that is mapped for it. Elsewhere it stays in place,
//! because garbage collectors and language runtimes expect a thread to be on its own stack.
//! musl cannot switch stacks, so there it always stays in place.

/// Runs `work` with at least 128 KiB of stack, unless there is no memory for that.
/// It may allocate and make system calls, so it is not for the event path or for a hit.
#[inline]
pub fn with_stack_room<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    run_with_room(&mut || result = work.take().map(|work| work()));
    result.expect("the work has run once")
}

cfg_select! {
    all(
        target_env = "gnu",
        any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "powerpc64"),
    ) => {
        use super::switch::run_with_room;
    }
    _ => {
        #[inline(never)]
        fn run_with_room(work: &mut dyn FnMut()) {
            work();
        }
    }
}
