//! Keeping the wide vector registers across a hook. It is on the event path.
//!
//! A compiler that inlines a system call takes every vector register to survive it, whereas the
//! hook may reach libc's `memcpy`, which uses AVX and AVX-512.

use crate::arch::link::{Intercept, Link, Request};
use std::arch::naked_asm;

/// The upper halves of `ymm`, the mask registers, the upper halves of `zmm`, and `zmm16` to `zmm31`.
const COMPONENTS: u32 = 0b1110_0100;
/// The last of those ends here in the standard format, or earlier on some processors.
const AREA: usize = 2688;

pub(super) fn careful_entry() -> Option<Intercept> {
    // A processor and a kernel that have AVX have `xsave`.
    std::arch::is_x86_feature_detected!("avx").then_some(keeping_vectors)
}

#[unsafe(naked)]
unsafe extern "C-unwind" fn keeping_vectors(request: &Request, link: &Link) -> isize {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "push rbp",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_rel_offset rbp, 0",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "sub rsp, {area}",
        "and rsp, -64",
        // `xsave` writes only some bits of the header, and `xrstor` wants the others clear.
        "xor edx, edx",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "mov [rsp + 512 + 8 * \\n], rdx",
        ".endr",
        "mov eax, {components}",
        "xsave [rsp]",
        "call [rsi + {intercept}]",
        "mov rcx, rax",
        "mov eax, {components}",
        "xor edx, edx",
        "xrstor [rsp]",
        "mov rax, rcx",
        "leave",
        ".cfi_def_cfa rsp, 8",
        ".cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        area = const AREA,
        components = const COMPONENTS,
        intercept = const Link::INTERCEPT_AT,
    )
}
