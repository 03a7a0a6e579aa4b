//! Test data and probes for x86-64.

use super::registers::State;
use super::sites::Case;
use crate::arch::call::Call::{Brk, Mmap, Munmap};
use crate::arch::native::instruction::Instruction;
use std::arch::naked_asm;
use yaxpeax_x86::long_mode::RegSpec;

pub(super) const SYSTEM_CALLS: &str = "0f05";

/// Includes constants that look like a site.
pub(super) const FILLER: &str = "90 c3 55 4889e5 31c0 0f1f440000 662e0f1f840000000000 f30f1efa \
    488b0500010000 c5fdefc0 62f17d48efc0 c4e1fb92cb c5fb93c0 c4e3f930c10f \
    48bab80b0000000f0500 b90f050000 4881ec0f050000";

pub(super) const CASES: &[Case] = &[
    ("a plain wrapper", "f30f1efa b80b000000 0f05 c3", Some(&[(4, 11, Some(Munmap))])),
    ("an `or` between", "b809000000 4183ca40 0f05 c3", Some(&[(0, 11, Some(Mmap))])),
    ("through ecx", "b90c000000 89c8 0f05 c3", Some(&[(0, 9, Some(Brk))])),
    ("a long form", "48c7c00b000000 0f05 c3", Some(&[(0, 9, Some(Munmap))])),
    ("syscall()", "4889f8 4889f7 4c8b4c2408 0f05 c3", Some(&[(6, 13, None)])),
    (
        "a static program's start",
        "be0c000000 31ff 89f0 0f05 4889c2 488d3c18 89f0 0f05 c3",
        Some(&[(0, 11, Some(Brk))]),
    ),
    ("a mask between", "b80b000000 c5fb92cb 0f05 c3", Some(&[(0, 11, Some(Munmap))])),
    ("a relative mask between", "b80b000000 c5f8900d00000000 0f05 c3", None),
    ("another call", "be09000000 b83e000000 0f05 c3", Some(&[])),
    ("an overwritten number", "b80b000000 31c0 0f05 c3", Some(&[])),
    ("a number before a return", "b80b000000 c3 0f05 c3", Some(&[])),
    ("a branch past the load", "7405 b80b000000 0f05 c3", None),
    ("a retry at the call", "b80b000000 0f05 75fc c3", None),
    ("a relative operand between", "b80b000000 488d3d00000000 0f05 c3", None),
    ("no room for a jump", "b80b000000 7502 0f05 c3", None),
];

pub(super) fn is_system_call(instruction: &str) -> bool {
    instruction == "syscall"
}

/// `lead` runs backwards from the call.
pub(super) fn loaded_number<'a>(mut lead: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
    if lead.clone().nth(1) == Some("lea (%rax,%rbx,1),%rdi") {
        return None; // `_dl_early_allocate` growing the heap.
    }
    let narrow = |register: &str| match register.strip_prefix("%r") {
        Some(name) if name.starts_with(char::is_numeric) => name.trim_end_matches('d').to_owned(),
        _ => register.get(2..).unwrap_or_default().to_owned(),
    };
    let mut holder = "ax".to_owned();
    loop {
        let line = lead.next().filter(|line| holder != "ax" || !is_system_call(line))?;
        let Some((operation, target)) = line.rsplit_once(',') else { continue };
        if narrow(target) == holder && !line.starts_with("cmp") && !line.starts_with("test") {
            let source = operation.strip_prefix("mov ")?;
            match source.strip_prefix("$0x") {
                Some(digits) => return usize::from_str_radix(digits, 16).ok(),
                None if source.starts_with('%') && source != "%rdi" => holder = narrow(source),
                None => return None,
            }
        }
    }
}

pub(super) const VECTORS: std::ops::Range<usize> = 32..64;

/// Words 0 to 11 are registers, 12 the flags, 16 to 31 the red zone. The site's instruction
/// straddles a page boundary, and so a cache line too.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn probe(input: &State, output: &mut State) {
    naked_asm!(
        ".irp register, rbx, rbp, r12, r13, r14, r15, rsi",
        "push \\register",
        ".endr",
        "mov rcx, rdi",
        "mov rax, [rcx + 96]",
        "and rax, 0x8d5",
        "push rax",
        "popfq",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "mov rax, [rcx + 128 + 8 * \\n]",
        "mov [rsp - 128 + 8 * \\n], rax",
        "movups xmm\\n, [rcx + 256 + 16 * \\n]",
        ".endr",
        ".set .Lword, 0",
        ".irp register, rdi, rsi, rdx, rbx, rbp, r8, r9, r10, r12, r13, r14, r15",
        "mov \\register, [rcx + 8 * .Lword]",
        ".set .Lword, .Lword + 1",
        ".endr",
        "jmp 2f",
        ".balign 4096",
        ".skip 4094, 0x90",
        "2:",
        "mov eax, {madvise}",
        "syscall",
        "mov rcx, [rsp]",
        "mov [rcx], rax",
        ".set .Lword, 1",
        ".irp register, rdi, rsi, rdx, rbx, rbp, r8, r9, r10, r12, r13, r14, r15",
        "mov [rcx + 8 * .Lword], \\register",
        ".set .Lword, .Lword + 1",
        ".endr",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "mov rax, [rsp - 128 + 8 * \\n]",
        "mov [rcx + 128 + 8 * \\n], rax",
        "movups [rcx + 256 + 16 * \\n], xmm\\n",
        ".endr",
        "pushfq",
        "pop qword ptr [rcx + 104]",
        ".irp register, rsi, r15, r14, r13, r12, rbp, rbx",
        "pop \\register",
        ".endr",
        "ret",
        madvise = const libc::SYS_madvise,
    )
}

/// The search decodes from the middle of instructions, so the decoder sees any bytes at all.
#[test]
fn no_bytes_upset_the_decoder() {
    let mut random = fastrand::Rng::with_seed(1);
    let leads: [&[u8]; _] =
        [&[], &[0x0f], &[0x66, 0x0f, 0x38], &[0xf3, 0x48, 0x0f], &[0x62], &[0xc4], &[0xc5]];
    for _ in 0..super::sites::rounds() * 100 {
        let (lead, mut code) = (*random.choice(&leads).unwrap(), random.u128(..).to_le_bytes());
        code[..lead.len()].copy_from_slice(lead);
        let instruction = Instruction::at(&code, 0);
        assert!((1..=15).contains(&instruction.len), "{code:02x?}");
        assert!(!instruction.is_movable() || instruction.target().is_none(), "{code:02x?}");
        instruction.writes(RegSpec::rax());
    }
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn trash() {
    naked_asm!(
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "pcmpeqb xmm\\n, xmm\\n",
        ".endr",
        ".irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11",
        "or \\register, -1",
        ".endr",
        "ret",
    )
}
