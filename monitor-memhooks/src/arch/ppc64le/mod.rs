//! ppc64le, with the ELFv2 convention.
//!
//! `sc` and `scv` clobber `r0`, `r9` to `r12`, `ctr`, `xer` and `cr0`, which leaves the trampoline
//! enough to work with. `scv` returns a negated error; `sc` returns it as it is, and sets
//! `cr0.so`. The stub always returns the first form, and the trampoline of an `sc` converts it.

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
pub(crate) const JUMP_REACH: usize = 32 << 20;
/// Reaches past the two instructions that set up the TOC pointer, to the local entry.
pub(crate) const ENTRY_LEN: usize = 16;
pub(crate) const DIVERSION_LEN: usize = 96;
pub(crate) const SMALLEST_HUGE_PAGE: usize = 2 << 20;
pub(crate) const LARGEST_HUGE_PAGE: usize = 16 << 30;

const B: u32 = 0x4800_0000;

pub(crate) fn jump(from: usize, to: usize) -> [u8; WORD] {
    (B | distance_field(from, to, 2, 24)).to_le_bytes()
}

pub(crate) fn jump_target(code: &[u8], addr: usize) -> Option<usize> {
    let word = word_at(code, 0).filter(|word| word & 0xfc00_0003 == B)?;
    addr.checked_add_signed(distance(word, 2, 24))
}

/// `tw`, on any condition.
pub(crate) fn is_breakpoint(code: &[u8]) -> bool {
    word_at(code, 0).is_some_and(|word| word & 0xfc00_07fe == 0x7c00_0008)
}

pub(crate) fn trampoline(original: &[u8], site: usize, addr: usize) -> Trampoline {
    let link = addr - size_of::<Link>();
    let part = |index: u32| (link >> (16 * index)) as u32 & 0xffff;
    let mut code = Trampoline::at(addr);
    code.add_words(&[
        0x3d60_0000 | part(3), // lis r11, ...
        0x616b_0000 | part(2), // ori r11, r11, ...
        0x796b_07c6,           // sldi r11, r11, 32
        0x656b_0000 | part(1), // oris r11, r11, ...
        0x616b_0000 | part(0), // ori r11, r11, ...
    ]);
    if original.len() > WORD {
        // This is `syscall()`.
        code.add(&original[..WORD]);
        code.add_words(&[
            0x2820_0000 | NUMBER_LIMIT as u32,       // cmpldi r0, NUMBER_LIMIT
            0x4080_0014,                             // bge .+20
            0xe98b_0000 | Link::IS_HOOKED_AT as u32, // ld r12, is_hooked(r11)
            0x7d8c_00ae,                             // lbzx r12, r12, r0
            0x2c0c_0000,                             // cmpwi r12, 0
            0x4082_0008,                             // bne .+8
        ]);
        code.add(&jump(code.here(), site + WORD));
    }
    code.add_words(&[
        0xe98b_0000 | Link::STUB_AT as u32, // ld r12, stub(r11)
        0x7d89_03a6,                        // mtctr r12
        0x7d48_02a6,                        // mflr r10
        0x4e80_0421,                        // bctrl
        0x4800_0010,                        // b .+16
    ]);
    // The stub returns here with a call that the hook has left.
    code.add_words(&[0x7d48_03a6]); // mtlr r10
    code.add(&original[original.len() - WORD..]);
    code.add(&jump(code.here(), site + original.len()));
    code.add_words(&[0x7d48_03a6]); // mtlr r10
    if original.ends_with(&sites::SC.to_le_bytes()) {
        code.add_words(&[
            0x3920_f000, // li r9, -4096
            0x7c23_4840, // cmpld r3, r9
            0x4c61_0b82, // crmove so, gt
            0x4081_0008, // ble .+8
            0x7c63_00d0, // neg r3, r3
        ]);
    }
    code.add(&jump(code.here(), site + original.len()));
    code
}

pub(crate) fn make_fetchable(range: AddrRange) {
    const SMALLEST_BLOCK: usize = 32;
    let blocks = || (range.start()..range.end()).step_by(SMALLEST_BLOCK);
    // SAFETY: cache maintenance on mapped memory, which changes no value.
    unsafe {
        blocks().for_each(|block| asm!("dcbst 0, {}", in(reg) block, options(nostack)));
        asm!("sync", options(nostack));
        blocks().for_each(|block| asm!("icbi 0, {}", in(reg) block, options(nostack)));
        asm!("sync", "isync", options(nostack));
    }
}

/// Entered with the link in `r11` and libc's link register in `r10`, where it is returned.
///
/// `intercept` is called at its global entry, where it finds its own TOC pointer; libc's is put
/// back afterwards. The frame leaves libc's 288 protected bytes alone, and keeps the vector
/// registers that a function need not. The unwind table passes over the trampoline, and names
/// `r12` as the return address, because libc's link register has to be described as well.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn stub() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_return_column 12",
        ".cfi_undefined 12",
        "stdu 1, -1248(1)",
        ".cfi_adjust_cfa_offset 1248",
        "std 2, 24(1)",
        ".cfi_rel_offset 2, 24",
        // The request.
        ".irp n, 3, 4, 5, 6, 7, 8",
        "std \\n, 8 + 8 * \\n(1)",
        ".endr",
        "std 0, 80(1)",
        "mflr 0",
        "mfcr 9",
        "ld 12, {resume}(11)",
        "std 0, 88(1)",
        "std 9, 96(1)",
        "std 10, 104(1)",
        "std 12, 112(1)",
        ".cfi_rel_offset 65, 104",
        ".cfi_rel_offset 12, 112",
        ".set .Lvector, 0",
        ".rept 52",
        "li 9, 128 + 16 * .Lvector",
        "stxvd2x .Lvector, 1, 9",
        ".set .Lvector, .Lvector + 1",
        ".endr",
        "addi 3, 1, 32",
        "mr 4, 11",
        "ld 12, {entry}(11)",
        "mtctr 12",
        "bctrl",
        "ld 2, 24(1)",
        ".set .Lvector, 0",
        ".rept 52",
        "li 9, 128 + 16 * .Lvector",
        "lxvd2x .Lvector, 1, 9",
        ".set .Lvector, .Lvector + 1",
        ".endr",
        ".irp n, 4, 5, 6, 7, 8",
        "ld \\n, 8 + 8 * \\n(1)",
        ".endr",
        "ld 12, 88(1)",
        "cmpdi 3, {left_to_site}",
        "bne 2f",
        "ld 3, 32(1)",
        "addi 12, 12, 4",
        "2:",
        "ld 0, 80(1)",
        "ld 9, 96(1)",
        "ld 10, 104(1)",
        "mtlr 12",
        "mtcr 9",
        "addi 1, 1, 1248",
        ".cfi_adjust_cfa_offset -1248",
        ".cfi_undefined 12",
        "blr",
        ".cfi_endproc",
        left_to_site = const LEFT_TO_SITE,
        resume = const Link::RESUME_AT,
        entry = const Link::ENTRY_AT,
    )
}

/// Uses `sc`, which every processor and kernel has.
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn enter_kernel(request: &Request) -> isize {
    naked_asm!(
        ".cfi_startproc",
        "ld 0, 48(3)",
        ".irp n, 8, 7, 6, 5, 4, 3",
        "ld \\n, 8 * (\\n - 3)(3)",
        ".endr",
        "sc",
        "bnslr",
        "neg 3, 3",
        "blr",
        ".ascii \"mrch\"", // This is `OWN_MARK`.
        ".cfi_endproc",
    )
}
