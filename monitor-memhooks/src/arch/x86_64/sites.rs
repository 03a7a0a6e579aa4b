//! Finding the sites in the x86-64 code of libc and its like.
//!
//! Only the neighbourhood of each `0f 05` is decoded, which keeps start-up short and needs no
//! symbols or unwind tables.

use super::instruction::{Flow, Instruction, boundary, decode_all, whole};
use super::{JUMP_LEN, LONGEST_RUN, SYSCALL};
use crate::arch::call::{Call, is_hooked_fork};
use crate::arch::{Origin, SearchError, Site, occurrences};
use mrcache_process::heap;
use yaxpeax_x86::long_mode::{Opcode, Operand, RegSpec};

/// How far before a call its number may be loaded.
const LOOK_BACK: usize = 256;
/// How far around a call to look for branches to it.
const NEIGHBOURHOOD: usize = 512;

pub(crate) fn find_sites(code: &[u8]) -> Result<Vec<Site>, SearchError> {
    let (mut sites, mut lead) = (Vec::new(), Vec::new());
    for offset in occurrences(code, &SYSCALL) {
        if !may_load_hooked_number(&code[offset.saturating_sub(LOOK_BACK)..offset]) {
            continue;
        }
        let start = boundary(code, offset.saturating_sub(NEIGHBOURHOOD), offset);
        lead.clear();
        heap::extend(&mut lead, decode_all(code, start, offset + 1))?;
        let Some((last, lead)) = lead.split_last() else { continue };
        if last.opcode() != Opcode::SYSCALL || last.offset != offset {
            continue;
        }
        let mut is_fork = false;
        let call = match number(lead) {
            Some(Number::Constant(number)) if is_hooked_fork(number) => {
                is_fork = true;
                None
            }
            Some(Number::Constant(number)) => match Call::from_number(number) {
                None => continue,
                call => call,
            },
            Some(Number::FirstArgument) => None,
            None => continue,
        };
        if call == Some(Call::Brk) && adds_to_break(lead) {
            continue;
        }
        let end = offset + SYSCALL.len();
        let rest = decode_all(code, end, end + NEIGHBOURHOOD);
        let at = match patch_point(lead, rest, offset) {
            None if is_fork => continue,
            at => at.ok_or(SearchError::UnknownCode { offset })?,
        };
        heap::push(&mut sites, Site { at, end, call, origin: Origin::Libc })?;
    }
    Ok(sites)
}

/// A quick test, without decoding, that rules out most calls.
fn may_load_hooked_number(mut bytes: &[u8]) -> bool {
    while let [_, rest @ ..] = bytes {
        match *bytes {
            [0x48, 0x89, 0xf8, ..] => return true, // mov rax, rdi
            [0xb8..=0xc7, low, high, 0, 0, ..]
                if let number = u16::from_le_bytes([low, high]).into()
                    && (Call::from_number(number).is_some() || is_hooked_fork(number)) =>
            {
                return true;
            }
            _ => bytes = rest,
        }
    }
    false
}

enum Number {
    Constant(usize),
    FirstArgument,
}

/// What `rax` holds after `lead`. A wrong guess of a hooked call does no harm, as the stub looks
/// at the real number.
fn number(lead: &[Instruction]) -> Option<Number> {
    let mut holder = RegSpec::rax();
    for instruction in lead.iter().rev() {
        let is_in_rax = holder == RegSpec::rax();
        if instruction.flow() == Flow::Away {
            // A number that is kept in another register may have been loaded blocks earlier.
            if is_in_rax {
                return None;
            }
            continue;
        }
        // A `pop` belongs to the exit of another path.
        if !instruction.writes(holder) || instruction.opcode() == Opcode::POP && !is_in_rax {
            continue;
        }
        if instruction.opcode() != Opcode::MOV || instruction.operand(0).width() < Some(4) {
            return None;
        }
        match instruction.operand(1) {
            Operand::Register { reg } if reg == RegSpec::rdi() && is_in_rax => {
                return Some(Number::FirstArgument);
            }
            Operand::Register { reg } => holder = whole(reg)?,
            _ => return instruction.constant(1).map(|number| Number::Constant(number as usize)),
        }
    }
    None
}

/// A static glibc starts up by asking for the break, adding a size, and setting it. That leaves
/// no room for a jump, and needs none, as it drops no page.
pub(super) fn adds_to_break(lead: &[Instruction]) -> bool {
    let [.., query, _, sum, _] = lead else { return false };
    query.opcode() == Opcode::SYSCALL
        && sum.opcode() == Opcode::LEA
        && sum.operand(0) == Operand::Register { reg: RegSpec::rdi() }
        && matches!(sum.operand(1), Operand::MemBaseIndexScale { base, .. } if base == RegSpec::rax())
}

/// The last instruction with room for a jump from which every path leads straight to the call,
/// and past which no other path joins.
fn patch_point(
    lead: &[Instruction],
    mut rest: impl Iterator<Item = Instruction>,
    call: usize,
) -> Option<usize> {
    let can_repeat = |it: &&Instruction| it.is_movable() && call - it.offset <= LONGEST_RUN;
    let at = lead.iter().rev().take_while(can_repeat).find(|long| long.len >= JUMP_LEN)?.offset;
    let joins = |it: &Instruction| it.target().is_some_and(|to| (at + 1..=call).contains(&to));
    (!lead.iter().any(joins) && !rest.any(|next| joins(&next))).then_some(at)
}
