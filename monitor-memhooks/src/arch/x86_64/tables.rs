//! Where the indirect jumps of a function lead.
//!
//! A compiler's `switch` jumps through a table of addresses, or of distances from the table's start.
//! Every address that the function names is tried as a table, and is read for as long as its entries
//! lead to instructions. That may find a target too many, which only makes a patch less likely.

use super::instruction::{Instruction, decode_part};
use crate::arch::findings::Code;
use mrcache_process::heap::{self, NoMemory};
use std::ops::Range;
use yaxpeax_x86::long_mode::{Opcode, Operand, RegSpec};

#[derive(PartialEq, Eq)]
pub(super) enum Jump {
    ThroughTable,
    /// It leaves the function, as it follows the epilogue or the function knows none of its labels.
    TailCall,
    /// It may lead anywhere, as a computed `goto` does.
    Unknown,
}

/// Whether the code names a label of its own, or a variable or a table that starts with one. A
/// `switch` names its table only to index it. Any other use is for a computed `goto`.
pub(super) fn names_label(
    code: &dyn Code,
    parts: &[Range<usize>],
    instructions: &[Instruction],
) -> bool {
    let base = code.address();
    let is_label = |addr: usize| is_inside(parts, addr.wrapping_sub(base));
    let held_at = |addr| Some(usize::from_le_bytes(code.constant(addr, 8)?.try_into().ok()?));
    let mut named = instructions.iter().flat_map(|it| it.addresses(base));
    named.any(|addr| is_label(addr) || held_at(addr).is_some_and(is_label))
}

/// Whether a computed `goto` may be compiled to this. A retpoline jumps to a thunk instead, or calls
/// one that lies inside the function.
pub(super) fn may_be_goto(instruction: &Instruction, parts: &[Range<usize>]) -> bool {
    match instruction.target() {
        Some(target) if instruction.opcode() == Opcode::CALL => is_inside(parts, target),
        Some(target) => !parts.iter().any(|part| part.contains(&target)),
        None => instruction.is_indirect_jump(),
    }
}

/// Whether the code names a table that may hold its labels, although the file does not show them.
pub(super) fn may_know_labels(instructions: &[Instruction]) -> bool {
    instructions.iter().any(|it| it.address_taken().or(table_of_addresses(it)).is_some())
}

fn is_inside(parts: &[Range<usize>], offset: usize) -> bool {
    parts.iter().any(|part| part.start < offset && offset < part.end)
}

/// Judges an indirect `jump` by the instructions `before` it.
pub(super) fn kind_of(jump: &Instruction, before: &[Instruction], may_know_labels: bool) -> Jump {
    let block = before.iter().rev().take_while(|it| !it.ends_block());
    let adds_table = |it: &Instruction| {
        it.opcode() == Opcode::ADD && matches!(it.operand(1), Operand::Register { .. })
    };
    let uses_table = match jump.operand(0) {
        Operand::Register { reg } => {
            let last_write = block.clone().find(|it| it.writes(reg));
            last_write.is_some_and(|it| adds_table(it) || table_of_addresses(it).is_some())
        }
        _ => table_of_addresses(jump).is_some(),
    };
    let frees_frame = |it: &Instruction| match it.opcode() {
        Opcode::ADD => it.writes(RegSpec::rsp()),
        opcode => matches!(opcode, Opcode::POP | Opcode::LEAVE),
    };
    if uses_table {
        Jump::ThroughTable
    } else if !may_know_labels
        || block.take_while(|it| it.opcode() != Opcode::CALL).any(frees_frame)
    {
        Jump::TailCall
    } else {
        Jump::Unknown
    }
}

/// The address of an array of pointers that the instruction indexes. Only a program that is not
/// position-independent has these.
fn table_of_addresses(instruction: &Instruction) -> Option<usize> {
    let is_load = matches!(instruction.opcode(), Opcode::JMP | Opcode::MOV);
    (0..2).filter(|_| is_load).find_map(|index| match instruction.operand(index) {
        Operand::MemIndexScaleDisp { scale: 8, disp, .. } => usize::try_from(disp).ok(),
        _ => None,
    })
}

/// The offsets to which the tables of these `instructions` lead, which are those of the `parts`.
pub(super) fn targets(
    code: &dyn Code,
    parts: &[Range<usize>],
    instructions: &[Instruction],
) -> Result<Vec<usize>, NoMemory> {
    let (base, mut tables, mut targets) = (code.address(), Vec::new(), Vec::new());
    for instruction in instructions {
        let named = instruction.address_taken();
        heap::extend(&mut tables, named.map(|at| (base.wrapping_add(at), 4)))?;
        heap::extend(&mut tables, table_of_addresses(instruction).map(|addr| (addr, 8)))?;
    }
    tables.sort_unstable();
    tables.dedup();
    // A case that cannot happen may lead to the end of the function.
    let is_target = |&at: &usize| match parts.iter().any(|part| part.contains(&at)) {
        true => instructions.binary_search_by_key(&at, |it| it.offset).is_ok(),
        false => parts.iter().any(|part| part.end == at) || starts_instruction(code, at),
    };
    // No table ends where the next starts: `array[index - 1]` names an address before its array.
    for (table, width) in tables {
        let entries = (table..usize::MAX).step_by(width).map_while(|addr| {
            match *code.constant(addr, width)? {
                [a, b, c, d] => {
                    Some(table.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]) as isize))
                }
                ref whole => Some(usize::from_le_bytes(whole.try_into().ok()?)),
            }
        });
        heap::extend(
            &mut targets,
            entries.map(|addr| addr.wrapping_sub(base)).take_while(is_target),
        )?;
    }
    targets.sort_unstable();
    targets.dedup();
    Ok(targets)
}

fn starts_instruction(code: &dyn Code, offset: usize) -> bool {
    let lead = code.function_at(offset).map(|function| function.code.start..offset + 1);
    lead.is_some_and(|lead| decode_part(code, lead).any(|it| it.offset == offset))
}
