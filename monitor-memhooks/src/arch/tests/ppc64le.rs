//! Test data and probes for ppc64le.

use super::registers::State;
use super::sites::Case;
use crate::arch::call::Call::{Ipc, Mmap, Munmap};
use std::arch::naked_asm;

pub(super) const SYSTEM_CALLS: &str = "44000002 44000001";

pub(super) const FILLER: &str = "60000000 4e800020 7c0802a6 f8010010 3860005b 48000041 00000000";

pub(super) const CASES: &[Case] = &[
    ("a plain wrapper", "3800005b 44000002 4ce30020 4e800020", Some(&[(4, 8, Some(Munmap))])),
    (
        "both instructions",
        "3800005a 4182000c 44000001 4e800020 44000002 4e800020",
        Some(&[(8, 12, Some(Mmap)), (16, 20, Some(Mmap))]),
    ),
    (
        "past a conditional return",
        "38000075 4d820020 44000002 4e800020",
        Some(&[(8, 12, Some(Ipc))]),
    ),
    (
        "syscall() with scv",
        "7c601b78 7c832378 7ca42b78 7cc53378 7ce63b78 7d074378 7d284b78 e92d8f98 75290010 \
         4182000c 44000001 4e800020 44000002 4e800020",
        Some(&[(24, 52, None)]),
    ),
    (
        "syscall() before scv",
        "7c601b78 7c832378 7ca42b78 7cc53378 7ce63b78 7d074378 7d284b78 44000002 4e800020",
        Some(&[(24, 32, None)]),
    ),
    ("another call", "3800005b 38000004 44000002 4e800020", Some(&[])),
    ("a number before a return", "3800005b 4e800020 44000002 4e800020", Some(&[])),
];

pub(super) fn is_system_call(instruction: &str) -> bool {
    matches!(instruction, "sc" | "scv 0")
}

/// `lead` runs backwards from the call.
pub(super) fn loaded_number<'a>(mut lead: impl Iterator<Item = &'a str>) -> Option<usize> {
    let line = lead.find(|line| line.starts_with("li r0,") || line.starts_with("mr r0,"))?;
    line.strip_prefix("li r0,")?.parse().ok()
}

pub(super) const VECTORS: std::ops::Range<usize> = 64..192;

/// Words 0 to 2 are `r3` to `r5`, 3 the condition register, 4 the link register, 5 `r2`, 14 to 31
/// those registers, 32 to 63 the protected zone and 64 to 191 the vector registers.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn probe(input: &State, output: &mut State) {
    naked_asm!(
        "stdu 1, -1536(1)",
        "mflr 0",
        "mfcr 9",
        "std 0, 32(1)",
        "std 9, 40(1)",
        "std 2, 48(1)",
        "std 4, 56(1)",
        ".irp n, 14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "std \\n, 8 * \\n(1)",
        "ld \\n, 8 * \\n(3)",
        ".endr",
        ".set .Lindex, 0",
        ".rept 64",
        "li 9, 512 + 16 * .Lindex",
        "stxvd2x .Lindex, 1, 9",
        "lxvd2x .Lindex, 3, 9",
        "ld 9, 256 + 8 * (.Lindex / 2)(3)",
        "std 9, -288 + 8 * (.Lindex / 2)(1)",
        ".set .Lindex, .Lindex + 1",
        ".endr",
        "ld 9, 24(3)",
        "mtcr 9",
        "ld 9, 32(3)",
        "mtlr 9",
        "ld 2, 40(3)",
        "ld 5, 16(3)",
        "ld 4, 8(3)",
        "ld 3, 0(3)",
        "li 0, {madvise}",
        "sc",
        "ld 4, 56(1)",
        "std 3, 0(4)",
        // Of `cr0`, only the error bit is defined.
        "mfcr 9",
        "clrldi 9, 9, 35",
        "std 9, 24(4)",
        "mflr 9",
        "std 9, 32(4)",
        "std 2, 40(4)",
        ".irp n, 14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "std \\n, 8 * \\n(4)",
        "ld \\n, 8 * \\n(1)",
        ".endr",
        ".set .Lindex, 0",
        ".rept 64",
        "li 9, 512 + 16 * .Lindex",
        "stxvd2x .Lindex, 4, 9",
        "lxvd2x .Lindex, 1, 9",
        "ld 9, -288 + 8 * (.Lindex / 2)(1)",
        "std 9, 256 + 8 * (.Lindex / 2)(4)",
        ".set .Lindex, .Lindex + 1",
        ".endr",
        "ld 0, 32(1)",
        "ld 9, 40(1)",
        "ld 2, 48(1)",
        "mtlr 0",
        "mtcr 9",
        "addi 1, 1, 1536",
        "blr",
        madvise = const libc::SYS_madvise,
    )
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn trash() {
    naked_asm!(
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,32,33,34,35,36,37,38,39,40,41,42,43,44,45,46,47,48,49,50,51",
        "xxlxor \\n, \\n, \\n",
        ".endr",
        // This overwrites the second halves, which a function need not keep.
        ".irp n, 14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "xxpermdi \\n, \\n, \\n, 0",
        ".endr",
        ".irp n, 0,3,4,5,6,7,8,9,10,11,12",
        "li \\n, -1",
        ".endr",
        "mtcrf 0xc7, 0",
        "blr",
    )
}

/// The site is never run unpatched, so this needs no processor or emulator that has `scv`.
#[test]
fn a_site_with_scv_returns_the_negated_error() {
    #[unsafe(naked)]
    unsafe extern "C" fn advise(addr: usize, len: usize, advice: usize) -> isize {
        naked_asm!("li 0, {}", ".long 0x44000001", "blr", const libc::SYS_madvise)
    }
    testkit::isolated(|| {
        super::registers::hook_this_program();
        let (page, advice) = (testkit::Pages::new(1), libc::MADV_DONTNEED as usize);
        assert_eq!(unsafe { advise(page.addr, 1, advice) }, 0);
        assert_eq!(unsafe { advise(page.addr + 1, 1, advice) }, -libc::EINVAL as isize);
    });
}
