//! Finding the system calls in x86-64 code other than libc's.
//!
//! The bytes `0f 05` are rare, and most of them lie inside other instructions or in tables. Where
//! the unwind table has a function around them, that function is decoded, and a call in it can be
//! patched. Elsewhere only the bytes nearby are decoded, and nothing is patched: they may be data
//! after all, or code such as Go's, whose stacks are too small for a hook.

use super::flow::Paths;
use super::instruction::{Instruction, LONGEST_INSTRUCTION, boundary, decode_all};
use super::sites::adds_to_break;
use super::{JUMP_LEN, LONGEST_RUN, OWN_CALL, SHORTEST_REPLACED, SYSCALL};
use crate::arch::call::Call;
use crate::arch::findings::{Findings, Function, FunctionAt};
use crate::arch::{Site, occurrences};
use mrcache_process::heap::{self, NoMemory};
use std::ops::Range;
use yaxpeax_x86::long_mode::Opcode;

/// How far before the bytes a first look starts. Decodings from different starts mostly meet within it.
const FIRST_LOOK: usize = 96;
/// How much is decoded on either side of a call that is in no function.
const NEIGHBOURHOOD: usize = 512;
/// Other bytes all but never decode to this many instructions in a row that make sense.
const CONVINCING_RUN: usize = 32;
/// A longer function is treated as none, which bounds the time and memory for one call.
const LONGEST_FUNCTION: usize = 256 << 10;

pub(crate) fn survey(
    code: &[u8],
    within: Range<usize>,
    function_at: FunctionAt<'_>,
) -> Result<Findings, NoMemory> {
    let mut findings = Findings::default();
    let mut decoded: Option<(Range<usize>, Paths)> = None;
    let searched = &code[within.start..code.len().min(within.end + SYSCALL.len() - 1)];
    for offset in occurrences(searched, &SYSCALL).map(|at| within.start + at) {
        if code[offset..].starts_with(OWN_CALL) {
            continue;
        }
        if !decoded.as_ref().is_some_and(|(function, _)| function.contains(&offset)) {
            let function = function_at(offset).filter(|it| it.code.len() <= LONGEST_FUNCTION);
            let floor = function.as_ref().map_or(0, |function| function.code.start);
            if !may_start_instruction(&code[floor..], offset - floor) {
                continue;
            }
            decoded = match function {
                Some(it) => Some((it.code.clone(), paths_of(code, it, function_at)?)),
                None => None,
            };
        }
        match &decoded {
            Some((_, paths)) if paths.is_orderly() => in_function(paths, offset, &mut findings)?,
            _ => in_the_open(code, offset, &mut findings)?,
        }
    }
    Ok(findings)
}

/// A quick test that rules out bytes which lie inside another instruction.
fn may_start_instruction(code: &[u8], offset: usize) -> bool {
    let from = offset.saturating_sub(FIRST_LOOK);
    let start = boundary(code, from, offset);
    // Where the decodings have not met, any one of them may be the true one.
    let tries = if from != 0 && start == from { LONGEST_INSTRUCTION } else { 1 };
    (start..start + tries).any(|at| decode_all(code, at, offset + 1).any(|it| it.offset == offset))
        || plain_load(code, offset).is_some()
}

/// Where `mov eax, N` starts, if it comes right before `offset` and `N` is a hooked number.
fn plain_load(code: &[u8], offset: usize) -> Option<usize> {
    let &[0xb8 | 0xc0, low, high, 0, 0] = code[..offset].last_chunk()? else { return None };
    Call::from_number(u16::from_le_bytes([low, high]).into()).map(|_| offset - 5)
}

/// A compiler moves unlikely blocks into an entry of their own. Those belong to the function if it
/// branches to them and they branch back.
fn paths_of(
    code: &[u8],
    function: Function,
    function_at: FunctionAt<'_>,
) -> Result<Paths, NoMemory> {
    let Function { code: own, mut has_landing_pads } = function;
    let mut parts = heap::collect([own.clone()])?;
    let alone = Paths::new(code, &parts, has_landing_pads)?;
    let mut tried = heap::collect([own.clone()])?;
    for target in alone.instructions().iter().filter_map(Instruction::branch_target) {
        let is_new = !tried.iter().any(|part| part.contains(&target));
        let Some(other) = is_new.then(|| function_at(target)).flatten() else { continue };
        let leads_back = |it: Instruction| it.branch_target().is_some_and(|to| own.contains(&to));
        if other.code.len() <= LONGEST_FUNCTION
            && decode_all(code, other.code.start, other.code.end).any(leads_back)
        {
            has_landing_pads |= other.has_landing_pads;
            heap::push(&mut parts, other.code.clone())?;
        }
        heap::push(&mut tried, other.code)?;
    }
    parts.sort_unstable_by_key(|part| part.start);
    if parts.len() == 1 { Ok(alone) } else { Paths::new(code, &parts, has_landing_pads) }
}

fn in_function(paths: &Paths, offset: usize, findings: &mut Findings) -> Result<(), NoMemory> {
    let Some(call) = paths.position(offset) else { return Ok(()) };
    let numbers = paths.numbers(call)?;
    if numbers.may_be_brk() && adds_to_break(&paths.instructions()[..call]) {
        return Ok(());
    }
    // A thread that ends itself may first unmap the very stack that a hook would run on.
    let rest = paths.instructions()[call + 1..].iter().take_while(|it| !it.ends_block());
    let next_call = (call + 1..).zip(rest).find(|(_, it)| it.opcode() == Opcode::SYSCALL);
    let then_exits = match next_call {
        Some((next, _)) => paths.numbers(next)?.exits(),
        None => false,
    };
    // The jump takes the place of an instruction from which the only path runs straight to the call.
    let can_repeat = |&position: &usize| {
        let it = paths.at(position);
        paths.only_follows(position + 1) && it.is_movable() && offset - it.offset <= LONGEST_RUN
    };
    let can_patch = paths.can_be_reached(call) && !then_exits;
    let run =
        (0..if can_patch { call } else { 0 }).rev().take_while(can_repeat).map(|it| paths.at(it));
    let long = run.clone().find(|it| it.len >= JUMP_LEN);
    let short = run.filter(|it| long.is_none() && it.len >= SHORTEST_REPLACED);
    let site = |it: &Instruction| Site { at: it.offset, end: offset + SYSCALL.len(), call: None };
    findings.add(offset, numbers, long.into_iter().chain(short).map(site))
}

/// Judges bytes that no orderly function holds, by whether they stand among sensible instructions.
fn in_the_open(code: &[u8], offset: usize, findings: &mut Findings) -> Result<(), NoMemory> {
    let mut start = boundary(code, offset.saturating_sub(NEIGHBOURHOOD), offset);
    if !decode_all(code, start, offset + 1).any(|it| it.offset == offset) {
        start = plain_load(code, offset).unwrap_or(offset);
    }
    let around = start..offset + NEIGHBOURHOOD;
    let paths = Paths::new(code, std::slice::from_ref(&around), true)?;
    let Some(call) = paths.position(offset) else { return Ok(()) };
    let (before, after) = paths.instructions().split_at(call);
    let is_code = plain_load(code, offset).is_some()
        || (start == 0 || before.len() >= CONVINCING_RUN)
            && !before.iter().rev().take(CONVINCING_RUN).any(Instruction::is_nonsense)
        || !after.iter().take(CONVINCING_RUN).any(Instruction::is_nonsense);
    if is_code { findings.add(offset, paths.numbers(call)?, []) } else { Ok(()) }
}
