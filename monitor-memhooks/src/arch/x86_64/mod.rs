//! x86-64. `syscall` is too short for a jump, so an instruction before it gives way instead.
//!
//! `syscall` clobbers `rcx` and `r11`, so the trampoline is free to pass the address to resume at
//! in one and the link in the other. The stub therefore returns straight to libc, and unwinders
//! see it as called from there.

mod flow;
mod foreign;
mod go;
pub(super) mod instruction;
mod sites;
mod tables;
mod vectors;

pub(crate) use foreign::survey;
pub(crate) use sites::find_sites;

use super::{Origin, Trampoline};
use crate::arch::call::{LEFT_TO_SITE, NUMBER_LIMIT};
use crate::arch::link::{Intercept, Link, Request};
use monitor_core::AddrRange;
use mrcache_process::heap::NoMemory;
use std::arch::{asm, naked_asm};

pub(crate) const JUMP_REACH: usize = 1 << 31;
pub(crate) const BREAKPOINT_LEN: usize = 1;
pub(crate) const ENTRY_LEN: usize = 8;
pub(crate) const DIVERSION_LEN: usize = 24;
pub(crate) const SMALLEST_HUGE_PAGE: usize = 2 << 20;
pub(crate) const LARGEST_HUGE_PAGE: usize = 1 << 30;

const JUMP_LEN: usize = 5;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const JMP: u8 = 0xe9;
const LEA_R11: [u8; 3] = [0x4c, 0x8d, 0x1d];
/// The most that a trampoline repeats.
const LONGEST_RUN: usize = 64;
/// A jump can replace an instruction this short. See [`forced_targets`].
const SHORTEST_REPLACED: usize = 3;
/// How [`enter_kernel`] makes its call, in every copy of this library. Surveys pass over it.
const OWN_CALL: &[u8] = b"\x0f\x05\x0f\x1f\x80mrch";

/// A jump that is longer than the instruction which it replaces overlaps the next one. A thread may
/// be about to run that, so its bytes must stay as they are. They then form the top of the jump's
/// distance, which leaves a window of 64 KiB or 16 MiB for the trampoline.
pub(crate) fn forced_targets(original: &[u8], addr: usize) -> Option<AddrRange> {
    if original == go::SITE {
        return None;
    }
    let free = instruction::Instruction::at(original, 0).len - 1;
    let mut lowest = *original.get(1..)?.first_chunk::<4>().filter(|_| free < 4)?;
    lowest[..free].fill(0);
    let start = (addr + JUMP_LEN).checked_add_signed(i32::from_le_bytes(lowest) as isize);
    Some(start.map_or(AddrRange::saturating(0, 0), |it| AddrRange::saturating(it, 1 << (8 * free))))
}

pub(crate) fn link_for(
    origin: Origin,
    original: &[u8],
    addr: usize,
    hook: Intercept,
    next: Option<&'static Link>,
) -> Result<Link, NoMemory> {
    let entry = vectors::careful_entry().filter(|_| origin != Origin::Libc).unwrap_or(hook);
    let stub = if origin == Origin::Go { go::stub_with_stacks()? } else { stub };
    let len = if original == go::SITE { go::BEFORE } else { original.len() };
    Ok(Link::new(stub as usize, entry, hook, addr + len, next))
}

pub(crate) fn put_jump(site: &mut [u8], from: usize, to: usize) -> usize {
    if site == go::SITE {
        site[..go::SKIP.len()].copy_from_slice(&go::SKIP);
        return go::BEFORE + put_jump(&mut site[go::BEFORE..], from + go::BEFORE, to);
    }
    site[0] = JMP;
    site[1..JUMP_LEN].copy_from_slice(&distance(from + JUMP_LEN, to));
    JUMP_LEN
}

pub(crate) fn jump_target(code: &[u8], addr: usize) -> Option<usize> {
    if code.starts_with(&go::SKIP) {
        return jump_target(code.get(go::BEFORE..)?, addr + go::BEFORE);
    }
    let &[JMP, a, b, c, d, ..] = code else { return None };
    (addr + JUMP_LEN).checked_add_signed(i32::from_le_bytes([a, b, c, d]) as isize)
}

/// The operand with which an instruction that ends at `end` names `target`.
fn distance(end: usize, target: usize) -> [u8; 4] {
    (target.wrapping_sub(end) as u32).to_le_bytes()
}

pub(crate) fn is_breakpoint(code: &[u8]) -> bool {
    code == [0xcc]
}

pub(crate) fn trampoline(mut original: &[u8], site: usize, addr: usize) -> Trampoline {
    const LEA_RCX: [u8; 3] = [0x48, 0x8d, 0x0d];
    const JMP_INDIRECT: [u8; 2] = [0xff, 0x25];
    let link = addr - size_of::<Link>();
    let mut code = Trampoline::at(addr);
    if original == go::SITE {
        go::add_way_back(&mut code, site);
        original = &original[..go::BEFORE];
    }
    code.add(&original[..original.len() - SYSCALL.len()]);
    code.add_relative(&LEA_RCX, site + original.len());
    code.add_relative(&LEA_R11, link);
    code.add_relative(&JMP_INDIRECT, link + Link::STUB_AT);
    code
}

impl Trampoline {
    /// Adds an instruction whose last operand is the distance to `target`.
    fn add_relative(&mut self, opcode: &[u8], target: usize) {
        self.add(opcode);
        self.add(&distance(self.here() + 4, target));
    }
}

/// Instruction fetch is coherent with stores.
pub(crate) fn make_fetchable(_: AddrRange) {}

/// Keeps the status flags, the red zone, the general registers and `xmm0` to `xmm15`.
///
/// It leaves wider vector state alone, which saves an `xsave`. No calling convention keeps that
/// across a call, so only a site's own function could have it live. In libc those are system-call
/// wrappers and start-up code, which use none. Sites elsewhere get [`vectors::careful_entry`].
///
/// A call that is not hooked, or that the hook leaves, goes back to libc's own `syscall` instruction with the stack as it
/// was, so `clone`, `vfork` and blocking calls behave as if nothing were patched.
#[unsafe(naked)]
unsafe extern "C" fn stub() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_def_cfa rsp, 0",
        ".cfi_register rip, rcx",
        "endbr64",
        "lea rsp, [rsp - 128]",
        ".cfi_adjust_cfa_offset 128",
        "push rcx",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_rel_offset rip, 0",
        // The status flags. `popfq` would cost as much as all the rest.
        "mov rcx, rax",
        "lahf",
        "seto al",
        "push rax",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_remember_state",
        "mov rax, rcx",
        "mov ecx, ecx",
        "cmp ecx, {limit}",
        "jae 2f",
        "add rcx, [r11 + {is_hooked}]",
        "cmp byte ptr [rcx], 0",
        "je 2f",

        "push rbp",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_rel_offset rbp, 0",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "and rsp, -16",
        "sub rsp, 256 + 8",
        // The request.
        ".irp register, rax, r9, r8, r10, rdx, rsi, rdi",
        "push \\register",
        ".endr",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps [rsp + 64 + 16 * \\n], xmm\\n",
        ".endr",
        "mov rdi, rsp",
        "mov rsi, r11",
        "call [r11 + {entry}]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps xmm\\n, [rsp + 64 + 16 * \\n]",
        ".endr",
        ".irp register, rdi, rsi, rdx, r10, r8, r9",
        "pop \\register",
        ".endr",
        "mov rcx, [rsp]", // The number.
        "leave",
        ".cfi_restore_state",
        "cmp rax, {left_to_site}",
        "jne 3f",
        "mov rax, rcx",

        "2:",
        "sub qword ptr [rsp + 8], 2",
        "3:",
        "mov rcx, rax",
        "pop rax",
        ".cfi_adjust_cfa_offset -8",
        "add al, 127", // overflows if it was 1
        "sahf",
        "mov rax, rcx",
        "pop rcx",
        ".cfi_adjust_cfa_offset -8",
        ".cfi_register rip, rcx",
        "lea rsp, [rsp + 128]",
        ".cfi_adjust_cfa_offset -128",
        ".byte 0x3e", // notrack: there is no landing pad in the middle of a wrapper
        "jmp rcx",
        ".cfi_endproc",
        limit = const NUMBER_LIMIT,
        left_to_site = const LEFT_TO_SITE,
        is_hooked = const Link::IS_HOOKED_AT,
        entry = const Link::ENTRY_AT,
    )
}

#[inline]
pub(crate) unsafe fn enter_kernel(request: &Request) -> isize {
    let [a, b, c, d, e, f] = *request.args();
    let result;
    // SAFETY: the caller's promise. The number comes from memory so that this is no site.
    unsafe {
        asm!(
            "mov rax, [rax]",
            "syscall",
            ".byte 0x0f, 0x1f, 0x80", // A long `nop`, whose operand completes `OWN_CALL`.
            ".ascii \"mrch\"",
            inout("rax") std::ptr::from_ref(request) as usize + Request::NUMBER_AT => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}
