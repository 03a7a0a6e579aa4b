//! Hooking the system calls of Go's runtime, which a few short assembly functions make. The stub is
//! on the event path.
//!
//! A goroutine's stack may have no room left at such a call, so the hook runs on one of ours. Go
//! lets that be: its signal handlers have stacks of their own, and it neither preempts nor moves a
//! goroutine at an address that it does not know.

use super::{JMP, LEA_R11, stub};
use crate::arch::call::NUMBER_LIMIT;
use crate::arch::findings::Code;
use crate::arch::link::Link;
use crate::arch::{Origin, Site, Trampoline};
use mrcache_process::heap::NoMemory;
use std::arch::naked_asm;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// How `Syscall6` begins, through which Go makes nearly all its calls. It moves its arguments, of
/// which one comes in `rcx`, makes the call, and compares the result.
const SYSCALL6: &[u8] =
    b"\x49\x89\xf2\x48\x89\xfa\x48\x89\xce\x48\x89\xdf\x0f\x05\x48\x3d\x01\xf0\xff\xff";

/// The last move, the call and the comparison. Only the comparison has room for a jump, so it gives
/// way, and the move becomes a short jump to it.
pub(super) const SITE: &[u8] = SYSCALL6.split_at(9).1;
/// How much of the site lies before the comparison.
pub(super) const BEFORE: usize = 5;
/// The short jump.
pub(super) const SKIP: [u8; 2] = [0xeb, BEFORE as u8 - 2];

/// The site of `Syscall6`, if the call at `offset` is that function's.
pub(super) fn site_around(code: &dyn Code, offset: usize) -> Option<Site> {
    let end = offset + 2 + SITE.len() - BEFORE;
    (code.bytes(end.checked_sub(SYSCALL6.len())?..end) == SYSCALL6).then(|| Site {
        at: end - SITE.len(),
        end,
        call: None,
        origin: Origin::Go,
    })
}

/// Begins the trampoline of [`SITE`], which is entered both before the call and after it. Afterwards
/// `rcx` holds the address of the comparison, whether the kernel or the stub has returned there.
pub(super) fn add_way_back(code: &mut Trampoline, site: usize) {
    let comparison = &SITE[BEFORE..];
    code.add_relative(&LEA_R11, site + BEFORE);
    code.add(&[0x4c, 0x39, 0xd9, 0x75, comparison.len() as u8 + 5]); // cmp rcx, r11; jne past these two
    code.add(comparison);
    code.add_relative(&[JMP], site + SITE.len());
}

/// So many threads can be in a hook at once. One more spins until a stack is free.
const STACKS: usize = 64;
const STACK_SIZE: usize = 64 << 10;
/// Where the stacks begin. The top word of each says whether it is in use.
static POOL: AtomicUsize = AtomicUsize::new(0);

/// The stub for Go's sites. The first call maps the stacks that it needs.
pub(super) fn stub_with_stacks() -> Result<unsafe extern "C" fn(), NoMemory> {
    if POOL.load(SeqCst) == 0 {
        let (len, protection) = (STACKS * STACK_SIZE, libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        // SAFETY: the mapping is new, and is unmapped only if nobody has learnt of it.
        unsafe {
            let pool = libc::mmap(null_mut(), len, protection, flags, -1, 0);
            if pool == libc::MAP_FAILED {
                return Err(NoMemory);
            } else if POOL.compare_exchange(0, pool as usize, SeqCst, SeqCst).is_err() {
                libc::munmap(pool, len);
            }
        }
    }
    Ok(on_own_stack)
}

/// Runs [`stub`] on a free stack, and touches no byte of the caller's. It changes the status
/// flags, which Go keeps across no system call.
#[unsafe(naked)]
unsafe extern "C" fn on_own_stack() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined rip",
        "endbr64",
        "cmp eax, {limit}",
        "jae 5f",
        // A child could not start from our stack.
        "cmp eax, {clone}",
        "je 5f",
        "cmp eax, {clone3}",
        "je 5f",
        "mov ecx, eax",
        "add rcx, [r11 + {is_hooked}]",
        "cmp byte ptr [rcx], 0",
        "je 5f",
        "2:",
        "pause",
        "mov ecx, {stacks} * {size}",
        "3:",
        "add rcx, [rip + {pool}]",
        "lock bts dword ptr [rcx - 8], 0",
        "jnc 4f",
        "sub rcx, [rip + {pool}]",
        "sub rcx, {size}",
        "jnz 3b",
        "jmp 2b",
        "4:",
        "mov [rcx - 16], rsp",
        "lea rsp, [rcx - 16]",
        "push qword ptr [r11 + {resume}]",
        "lea rcx, [rip + 6f]",
        // The stub looks at the number again, and goes two bytes back if it is no longer hooked.
        "jmp {stub}",
        "syscall",
        "6:",
        ".byte 0x0f, 0x1f, 0x80", // This completes `OWN_CALL`.
        ".ascii \"mrch\"",
        "pop rcx",
        "mov r11, rsp",
        "mov rsp, [r11]",
        "mov dword ptr [r11 + 8], 0",
        ".byte 0x3e", // notrack
        "jmp rcx",
        "5:",
        "mov rcx, [r11 + {resume}]",
        "sub rcx, 2",
        ".byte 0x3e",
        "jmp rcx",
        ".cfi_endproc",
        limit = const NUMBER_LIMIT,
        clone = const libc::SYS_clone,
        clone3 = const libc::SYS_clone3,
        is_hooked = const Link::IS_HOOKED_AT,
        resume = const Link::RESUME_AT,
        stacks = const STACKS,
        size = const STACK_SIZE,
        pool = sym POOL,
        stub = sym stub,
    )
}
