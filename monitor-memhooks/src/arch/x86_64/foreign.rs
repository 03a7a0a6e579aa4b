//! Finding the system calls in x86-64 code other than libc's.
//!
//! The bytes `0f 05` are rare, and most of them lie inside other instructions or in tables. Where
//! the unwind table has a function around them, that function is decoded, and a call in it can be
//! patched. Elsewhere only the bytes nearby are decoded, and they may be data after all. So nothing
//! is patched there, except Go's code, which has no such table and no data among it.

use super::flow::Paths;
use super::instruction::{Instruction, LONGEST_INSTRUCTION, boundary, decode_all, decode_part};
use super::sites::adds_to_break;
use super::{JUMP_LEN, LONGEST_RUN, OWN_CALL, SHORTEST_REPLACED, SYSCALL, go};
use crate::arch::call::Call;
use crate::arch::findings::{Code, Findings, Function, Numbers};
use crate::arch::{Origin, Site, occurrences};
use mrcache_process::heap::{self, NoMemory};
use std::ops::Range;
use std::slice;
use yaxpeax_x86::long_mode::Opcode;

/// How far before the bytes a first look starts. Decodings from different starts mostly meet within it.
const FIRST_LOOK: usize = 96;
/// How much is decoded on either side of a call that is in no function.
const NEIGHBOURHOOD: usize = 512;
/// Other bytes all but never decode to this many instructions in a row that make sense.
const CONVINCING_RUN: usize = 32;

pub(crate) fn survey(
    code: &dyn Code,
    within: Range<usize>,
    findings: &mut Findings,
) -> Result<(), NoMemory> {
    let mut decoded: Option<(Range<usize>, Paths)> = None;
    let searched = code.bytes(within.start..within.end + SYSCALL.len() - 1);
    for offset in occurrences(searched, &SYSCALL).map(|at| within.start + at) {
        if code.bytes(offset..offset + OWN_CALL.len()) == OWN_CALL {
            continue;
        }
        if !decoded.as_ref().is_some_and(|(function, _)| function.contains(&offset)) {
            let function = function_of_call(code, offset);
            let floor = function.as_ref().map_or(0, |function| function.code.start);
            let start = floor.max(offset.saturating_sub(FIRST_LOOK + 1));
            let lead = code.bytes(start..offset + LONGEST_INSTRUCTION);
            if !may_start_instruction(lead, offset - start) && plain_load(code, offset).is_none() {
                continue;
            }
            decoded = match function {
                Some(it) => Some((it.code.clone(), paths_of(code, it)?)),
                None => None,
            };
        }
        match &decoded {
            Some((_, paths)) if paths.is_orderly() => {
                in_function(paths, offset, Origin::Program, findings)?;
            }
            Some((_, paths)) => {
                let is_reached = paths.position(offset).is_some_and(|it| paths.can_be_reached(it));
                let clue = if is_reached { Clue::IsReached } else { Clue::None };
                in_the_open(code, offset, clue, findings)?;
            }
            None if code.has_go() => in_the_open(code, offset, Clue::IsGo, findings)?,
            None => in_the_open(code, offset, Clue::None, findings)?,
        }
    }
    Ok(())
}

/// The unwind table may end just before a call that changes the stack, as in glibc's `clone`.
fn function_of_call(code: &dyn Code, offset: usize) -> Option<Function> {
    code.function_at(offset).or_else(|| {
        let before = code.function_at(offset.checked_sub(1)?)?;
        Some(Function { code: before.code.start..offset + SYSCALL.len(), ..before })
    })
}

/// A quick test that rules out bytes which lie inside another instruction.
fn may_start_instruction(code: &[u8], offset: usize) -> bool {
    let from = offset.saturating_sub(FIRST_LOOK);
    let start = boundary(code, from, offset);
    // Where the decodings have not met, any one of them may be the true one.
    let tries = if from != 0 && start == from { LONGEST_INSTRUCTION } else { 1 };
    (start..start + tries).any(|at| decode_all(code, at, offset + 1).any(|it| it.offset == offset))
}

/// Where `mov eax, N` starts, if it comes right before `offset` and `N` is a hooked number.
fn plain_load(code: &dyn Code, offset: usize) -> Option<usize> {
    let &[0xb8 | 0xc0, low, high, 0, 0] = code.bytes(offset.checked_sub(5)?..offset) else {
        return None;
    };
    Call::from_number(u16::from_le_bytes([low, high]).into()).map(|_| offset - 5)
}

/// A compiler moves unlikely blocks into an entry of their own. Those belong to the function if it
/// branches to them and they branch back.
fn paths_of(code: &dyn Code, function: Function) -> Result<Paths, NoMemory> {
    let Function { code: own, mut has_landing_pads } = function;
    let (mut parts, mut tried) = (heap::collect([own.clone()])?, heap::collect([own])?);
    loop {
        let (paths, known) = (Paths::new(code, &parts, has_landing_pads)?, parts.len());
        for &target in paths.exits() {
            let is_new = !tried.iter().any(|part| part.contains(&target));
            let Some(other) = is_new.then(|| code.function_at(target)).flatten() else { continue };
            let theirs = Paths::new(code, slice::from_ref(&other.code), other.has_landing_pads)?;
            if theirs.exits().iter().any(|to| parts.iter().any(|part| part.contains(to))) {
                has_landing_pads |= other.has_landing_pads;
                heap::push(&mut parts, other.code.clone())?;
            }
            heap::push(&mut tried, other.code)?;
        }
        if parts.len() == known {
            return Ok(paths);
        }
        parts.sort_unstable_by_key(|part| part.start);
    }
}

fn in_function(
    paths: &Paths,
    offset: usize,
    origin: Origin,
    findings: &mut Findings,
) -> Result<(), NoMemory> {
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
    let run = (0..if then_exits { 0 } else { call }).rev().take_while(can_repeat);
    let run = run.map(|it| paths.at(it));
    let long = run.clone().find(|it| it.len >= JUMP_LEN);
    let short = run.filter(|it| long.is_none() && it.len >= SHORTEST_REPLACED);
    let end = offset + SYSCALL.len();
    let site = |it: &Instruction| Site { at: it.offset, end, call: None, origin };
    if paths.can_be_reached(call) {
        findings.add(offset, numbers, long.into_iter().chain(short).map(site), long.is_some())?;
    }
    // A patch that a jump may pass by still serves those who rely on the hooks alone.
    if !paths.can_be_reached(call) || paths.has_unknown_jump() {
        findings.add(offset, numbers, [], false)?;
    }
    Ok(())
}

/// What is known of bytes that no orderly function holds.
#[derive(PartialEq)]
enum Clue {
    None,
    IsGo,
    /// A function's own paths lead to them, so they are code however odd their neighbours are.
    IsReached,
}

/// Judges bytes that no orderly function holds, by whether they stand among sensible instructions.
fn in_the_open(
    code: &dyn Code,
    offset: usize,
    clue: Clue,
    findings: &mut Findings,
) -> Result<(), NoMemory> {
    let is_go = clue == Clue::IsGo;
    if is_go && let Some(site) = go::site_around(code, offset) {
        return findings.add(offset, Numbers::UNKNOWN, [site], true);
    }
    let floor = offset.saturating_sub(NEIGHBOURHOOD + 1);
    let lead = code.bytes(floor..offset + LONGEST_INSTRUCTION);
    let mut start = floor + boundary(lead, floor.min(1), offset - floor);
    if !decode_part(code, start..offset + 1).any(|it| it.offset == offset) {
        start = plain_load(code, offset).unwrap_or(offset);
    }
    let around = start..offset + NEIGHBOURHOOD;
    let mut paths = Paths::new(code, slice::from_ref(&around), true)?;
    paths.ignore_unknown_jumps();
    let Some(call) = paths.position(offset) else { return Ok(()) };
    let (before, after) = paths.instructions().split_at(call);
    let follows_code = (start == 0 || before.len() >= CONVINCING_RUN)
        && !before.iter().rev().take(CONVINCING_RUN).any(Instruction::is_nonsense);
    let leads_to_code = !after.iter().take(CONVINCING_RUN).any(Instruction::is_nonsense);
    if is_go && follows_code && leads_to_code {
        in_function(&paths, offset, Origin::Go, findings)
    } else if clue == Clue::IsReached
        || follows_code
        || leads_to_code
        || plain_load(code, offset).is_some()
    {
        findings.add(offset, paths.numbers(call)?, [], false)
    } else {
        Ok(())
    }
}
