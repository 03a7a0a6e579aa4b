//! Stopping a thread after every instruction, with the x86 trap flag.

use std::arch::asm;

pub const TRAP_FLAG: i64 = 0x100;

pub type Handler = extern "C" fn(libc::c_int, &libc::siginfo_t, &mut libc::ucontext_t);

pub fn on_signal(signal: libc::c_int, handler: Handler) {
    // SAFETY: the structure is valid as zeroes, and the handler has the form that the flag asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
    }
}

/// Runs `body`, and `handler` after each of its instructions.
pub fn step_through<T>(handler: Handler, body: impl FnOnce() -> T) -> T {
    on_signal(libc::SIGTRAP, handler);
    // SAFETY: only the trap flag changes, and its signal has a handler.
    unsafe { asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    // SAFETY: as above.
    unsafe { asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !TRAP_FLAG) };
    result.unwrap()
}
