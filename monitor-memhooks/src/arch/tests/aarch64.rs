//! Test data and probes for aarch64.

use super::registers::State;
use super::sites::{Case, assemble};
use crate::arch;
use crate::arch::call::Call::{Mremap, Munmap};
use crate::arch::link::Link;
use crate::sys::hardening::{PROT_BTI, is_guarded};
use crate::sys::scratch::Scratch;
use std::arch::naked_asm;

pub(super) const SYSTEM_CALLS: &str = "d4000001";

pub(super) const FILLER: &str = "d503201f d65f03c0 a9bf7bfd aa0103e0 d2801ae0 d503245f 94000010";

pub(super) const CASES: &[Case] = &[
    ("a plain wrapper", "d503245f d2801ae8 d4000001 d65f03c0", Some(&[(8, 12, Some(Munmap))])),
    ("a move between", "52801b08 aa0503e4 d4000001 d65f03c0", Some(&[(8, 12, Some(Mremap))])),
    (
        "two paths from one load",
        "d2801ae8 b4000060 d4000001 d65f03c0 d4000001 d65f03c0",
        Some(&[(8, 12, Some(Munmap)), (16, 20, Some(Munmap))]),
    ),
    ("a branch back", "d4000001 d65f03c0 d2801ae8 17fffffd", Some(&[(0, 4, Some(Munmap))])),
    ("syscall()", "2a0003e8 aa0103e0 aa0703e6 d4000001 d65f03c0", Some(&[(8, 16, None)])),
    ("another call", "d2801ae8 d2800808 d4000001 d65f03c0", Some(&[])),
    ("a number before a return", "d2801ae8 d65f03c0 d4000001 d65f03c0", Some(&[])),
    ("a branch into syscall()", "d2801ae8 14000002 2a0003e8 d4000001 d65f03c0", None),
];

pub(super) fn is_system_call(instruction: &str) -> bool {
    instruction == "svc #0x0"
}

/// `lead` runs backwards from the call.
pub(super) fn loaded_number<'a>(mut lead: impl Iterator<Item = &'a str>) -> Option<usize> {
    let source = lead
        .find_map(|line| line.strip_prefix("mov x8, ").or_else(|| line.strip_prefix("mov w8, ")))?;
    usize::from_str_radix(source.strip_prefix("#0x")?, 16).ok()
}

pub(super) const VECTORS: std::ops::Range<usize> = 32..96;

/// Words 0 to 30 are the general registers, and 31 the flags.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn probe(input: &State, output: &mut State) {
    naked_asm!(
        "sub sp, sp, #256",
        "str x1, [sp]",
        ".irp n, 18,19,20,21,22,23,24,25,26,27,28,29,30",
        "str x\\n, [sp, #8 * \\n]",
        ".endr",
        ".irp n, 8,9,10,11,12,13,14,15",
        "str d\\n, [sp, #8 * \\n]",
        ".endr",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "ldr q\\n, [x0, #256 + 16 * \\n]",
        ".endr",
        "ldr x1, [x0, #248]",
        "and x1, x1, #0xf0000000",
        "msr nzcv, x1",
        ".irp n, 1,2,3,4,5,6,7,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,0",
        "ldr x\\n, [x0, #8 * \\n]",
        ".endr",
        "mov x8, #{madvise}",
        "svc #0",
        "str x1, [sp, #8]",
        "ldr x1, [sp]",
        ".irp n, 0,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30",
        "str x\\n, [x1, #8 * \\n]",
        ".endr",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "str q\\n, [x1, #256 + 16 * \\n]",
        ".endr",
        "ldr x2, [sp, #8]",
        "mrs x3, nzcv",
        "str x2, [x1, #8]",
        "str x3, [x1, #248]",
        ".irp n, 18,19,20,21,22,23,24,25,26,27,28,29,30",
        "ldr x\\n, [sp, #8 * \\n]",
        ".endr",
        ".irp n, 8,9,10,11,12,13,14,15",
        "ldr d\\n, [sp, #8 * \\n]",
        ".endr",
        "add sp, sp, #256",
        "ret",
        madvise = const libc::SYS_madvise,
    )
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn trash() {
    naked_asm!(
        ".irp n, 0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "movi v\\n\\().16b, #0xff",
        ".endr",
        // This clears the upper halves, which a function need not keep.
        ".irp n, 8,9,10,11,12,13,14,15",
        "fmov d\\n, d\\n",
        ".endr",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18",
        "mov x\\n, #-1",
        ".endr",
        "ret",
    )
}

#[test]
fn the_guard_flag_is_read_from_the_right_entry() {
    let smaps = "1000-2000 r-xp 0 0:0 0\nSize: 4 kB\nVmFlags: rd ex bt\n\
                 2000-3000 r-xp 0 0:0 0\nSize: 4 kB\nVmFlags: rd ex\n";
    let answers = [0xfff, 0x1000, 0x1fff, 0x2000].map(|addr| is_guarded(smaps.as_bytes(), addr));
    assert_eq!(answers, [false, true, true, false]);
}

/// A site, its trampoline and a copy of the stub run from a page where BTI is enforced.
#[test]
fn a_hooked_call_needs_no_missing_landing_pad() {
    const PAD: usize = 0;
    const SITE: usize = 8;
    const LINK: usize = 64;
    const STUB: usize = 512;
    testkit::isolated(|| unsafe {
        let mut page = Scratch::anonymous(testkit::page_size()).unwrap();
        let base = page.range().start();
        let entry = LINK + size_of::<Link>();
        // bti c; mov x8, #233; svc #0; ret
        let wrapper = assemble("d503245f d2801d28 d4000001 d65f03c0");
        let mut link =
            arch::link_for(arch::Origin::Libc, &[0; 4], base + SITE, crate::hook::intercept, None)
                .unwrap();
        (&raw mut link).byte_add(Link::STUB_AT).cast::<usize>().write(base + STUB);
        ((base + LINK) as *mut Link).write(link);
        page.write(PAD, &wrapper);
        page.write(SITE, &arch::native::jump(base + SITE, base + entry));
        let trampoline = arch::trampoline(&wrapper[SITE..SITE + 4], base + SITE, base + entry);
        page.write(entry, trampoline.bytes());
        page.write(STUB, std::slice::from_raw_parts(arch::native::stub as *const u8, 512));
        let Ok(_code) = page.into_code(PROT_BTI) else {
            return testkit::skip("this processor has no BTI");
        };
        let advise: extern "C" fn(usize, usize, i32) -> isize = std::mem::transmute(base + PAD);
        assert_eq!(advise(1, 1, libc::MADV_DONTNEED), -libc::EINVAL as isize);
    });
}
