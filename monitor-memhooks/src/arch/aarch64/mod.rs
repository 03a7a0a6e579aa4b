//! aarch64. `svc` keeps every register but `x0`, so the trampoline makes room for its own two.
//!
//! Libc is left and re-entered by direct branches, which need no landing pad under BTI.

mod sites;

pub(crate) use super::words::{forced_targets, link_for, put_jump};
pub(super) use sites::ISA;

use super::Trampoline;
use super::words::{WORD, distance, distance_field, word_at};
use crate::arch::call::{LEFT_TO_SITE, NUMBER_LIMIT};
use crate::arch::link::Link;
use crate::arch::link::Request;
use monitor_core::AddrRange;
use std::arch::{asm, naked_asm};

pub(crate) const BREAKPOINT_LEN: usize = WORD;
pub(crate) const JUMP_REACH: usize = 128 << 20;
pub(crate) const ENTRY_LEN: usize = 8;
pub(crate) const DIVERSION_LEN: usize = 32;
pub(crate) const SMALLEST_HUGE_PAGE: usize = 64 << 10;
pub(crate) const LARGEST_HUGE_PAGE: usize = 16 << 30;

const B: u32 = 0x1400_0000;

pub(crate) fn jump(from: usize, to: usize) -> [u8; WORD] {
    (B | distance_field(from, to, 0, 26)).to_le_bytes()
}

pub(crate) fn jump_target(code: &[u8], addr: usize) -> Option<usize> {
    let word = word_at(code, 0).filter(|word| word & 0xfc00_0000 == B)?;
    addr.checked_add_signed(distance(word, 0, 26))
}

/// `brk`, with any number.
pub(crate) fn is_breakpoint(code: &[u8]) -> bool {
    word_at(code, 0).is_some_and(|word| word & 0xffe0_001f == 0xd420_0000)
}

pub(crate) fn trampoline(original: &[u8], site: usize, addr: usize) -> Trampoline {
    let link = addr - size_of::<Link>();
    let to_link = |code: &Trampoline, field| distance_field(code.here(), link + field, 5, 19);
    let mut code = Trampoline::at(addr);
    if original.len() > WORD {
        // This is `syscall()`, a function, so the flags and `x16` are free.
        code.add(&original[..WORD]);
        code.add_words(&[
            0x5800_0010 | to_link(&code, Link::IS_HOOKED_AT), // ldr x16, is_hooked
            0x7100_011f | (NUMBER_LIMIT as u32) << 10,        // cmp w8, #NUMBER_LIMIT
            0x5400_0062,                                      // b.hs .+12
            0x3868_4a10,                                      // ldrb w16, [x16, w8, uxtw]
            0x3500_0050,                                      // cbnz w16, .+8
        ]);
        code.add(&jump(code.here(), site + WORD));
    }
    code.add_words(&[0xa9bf_7bf0]); // stp x16, x30, [sp, #-16]!
    code.add_words(&[0x1000_0010 | to_link(&code, 0)]); // adr x16, link
    code.add_words(&[
        0x5800_001e | to_link(&code, Link::STUB_AT), // ldr x30, stub
        0xd63f_03c0,                                 // blr x30
        0xa8c1_7bf0,                                 // ldp x16, x30, [sp], #16
    ]);
    code.add(&jump(code.here(), site + original.len()));
    // The stub returns here with a call that the hook has left.
    code.add_words(&[0xa8c1_7bf0]); // ldp x16, x30, [sp], #16
    code.add(&original[original.len() - WORD..]);
    code.add(&jump(code.here(), site + original.len()));
    code
}

pub(crate) fn make_fetchable(range: AddrRange) {
    // SAFETY: cache maintenance on mapped memory, which Linux allows and which changes no value.
    unsafe {
        let cache_type: usize;
        asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nomem, nostack));
        let lines = |log_words: usize| (range.start()..range.end()).step_by(4 << (log_words & 0xf));
        lines(cache_type >> 16)
            .for_each(|line| asm!("dc cvau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", options(nostack));
        lines(cache_type).for_each(|line| asm!("ic ivau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", "isb", options(nostack));
    }
}

/// Entered with the link in `x16`, and libc's `x16` and `x30` on the stack.
///
/// The unwind table passes over the trampoline. It names `x17` as the return address, because
/// libc's `x30` has to be described as well.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn stub() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_return_column x17",
        ".cfi_def_cfa sp, 16",
        ".cfi_offset x30, -8",
        ".cfi_undefined x17",
        "hint #34", // bti c
        "sub sp, sp, #688",
        ".cfi_adjust_cfa_offset 688",
        // The request.
        "stp x0, x1, [sp]",
        "stp x2, x3, [sp, #16]",
        "stp x4, x5, [sp, #32]",
        "str x8, [sp, #48]",
        ".irp n, 6, 7, 9, 10, 11, 12, 13, 14, 15, 17, 18",
        "str x\\n, [sp, #8 + 8 * \\n]",
        ".endr",
        "mrs x9, nzcv",
        "ldr x10, [x16, #{resume}]",
        "str x9, [sp, #72]",
        "stp x10, x30, [sp, #160]",
        ".cfi_rel_offset x17, 160",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "str q\\n, [sp, #176 + 16 * \\n]",
        ".endr",
        "mov x0, sp",
        "mov x1, x16",
        "ldr x9, [x16, #{entry}]",
        "blr x9",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "ldr q\\n, [sp, #176 + 16 * \\n]",
        ".endr",
        "ldr x30, [sp, #168]",
        "mov x9, #{left_to_site}",
        "cmp x0, x9",
        "b.ne 2f",
        "ldr x0, [sp]",
        "add x30, x30, #8",
        "2:",
        "ldr x9, [sp, #72]",
        "msr nzcv, x9",
        ".irp n, 6, 7, 9, 10, 11, 12, 13, 14, 15, 17, 18",
        "ldr x\\n, [sp, #8 + 8 * \\n]",
        ".endr",
        "ldp x1, x2, [sp, #8]",
        "ldp x3, x4, [sp, #24]",
        "ldp x5, x8, [sp, #40]",
        "add sp, sp, #688",
        ".cfi_adjust_cfa_offset -688",
        ".cfi_undefined x17",
        "ret",
        ".cfi_endproc",
        left_to_site = const LEFT_TO_SITE,
        resume = const Link::RESUME_AT,
        entry = const Link::ENTRY_AT,
    )
}

#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn enter_kernel(request: &Request) -> isize {
    naked_asm!(
        ".cfi_startproc",
        "hint #34", // bti c
        "ldr x8, [x0, #48]",
        "ldp x4, x5, [x0, #32]",
        "ldp x2, x3, [x0, #16]",
        "ldp x0, x1, [x0]",
        "svc #0",
        "ret",
        ".ascii \"mrch\"", // This is `OWN_MARK`.
        ".cfi_endproc",
    )
}
