//! Finding the sites in x86-64 code.
//!
//! Only the neighbourhood of each `0f 05` is decoded, which keeps start-up short and needs no
//! symbols or unwind tables.

use super::{JUMP_LEN, SYSCALL};
use crate::arch::{Site, UnknownCode, occurrences};
use crate::call::Call;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register,
};

/// How far before a call its number may be loaded.
const LOOK_BACK: usize = 256;
/// How far around a call to look for branches to it.
const NEIGHBOURHOOD: usize = 512;
/// The most that a trampoline repeats.
const LONGEST_RUN: usize = 64;
const LONGEST_INSTRUCTION: usize = 15;

pub(crate) fn find_sites(code: &[u8]) -> Result<Vec<Site>, UnknownCode> {
    let mut sites = Vec::new();
    for offset in occurrences(code, &SYSCALL) {
        if !may_load_hooked_number(&code[offset.saturating_sub(LOOK_BACK)..offset]) {
            continue;
        }
        let start = boundary(code, offset.saturating_sub(NEIGHBOURHOOD), offset);
        let lead = decode(code, start, offset + 1);
        let Some((last, lead)) = lead.split_last() else { continue };
        if last.code() != Code::Syscall || last.ip() != offset as u64 {
            continue;
        }
        let call = match number(lead) {
            Some(Number::Constant(number)) => match Call::from_number(number as usize) {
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
        let rest = decode(code, end, end + NEIGHBOURHOOD);
        let at = patch_point(lead, &rest, offset).ok_or(UnknownCode { offset })?;
        sites.push(Site { at, end, call });
    }
    Ok(sites)
}

/// A quick test, without decoding, that rules out most calls.
fn may_load_hooked_number(mut bytes: &[u8]) -> bool {
    while let [_, rest @ ..] = bytes {
        match *bytes {
            [0x48, 0x89, 0xf8, ..] => return true, // mov rax, rdi
            [0xb8..=0xc7, low, high, 0, 0, ..]
                if Call::from_number(u16::from_le_bytes([low, high]).into()).is_some() =>
            {
                return true;
            }
            _ => bytes = rest,
        }
    }
    false
}

fn decoder(code: &[u8], offset: usize) -> Decoder<'_> {
    Decoder::with_ip(64, &code[offset.min(code.len())..], offset as u64, DecoderOptions::NONE)
}

/// The instructions that start in `start..end`. Their addresses are offsets.
fn decode(code: &[u8], start: usize, end: usize) -> Vec<Instruction> {
    decoder(code, start).into_iter().take_while(|next| next.ip() < end as u64).collect()
}

/// The start of an instruction, soon after `from`. One of any 15 offsets in a row is such a
/// start, so where the decodings from all of them meet is one too.
fn boundary(code: &[u8], from: usize, limit: usize) -> usize {
    if from == 0 {
        return 0;
    }
    // Bit n is set if a decoding has reached `offset + n`.
    let (mut offset, mut reached) = (from, (1_u32 << LONGEST_INSTRUCTION) - 1);
    while reached != 1 && offset < limit {
        if reached & 1 != 0 {
            reached |= 1 << decoder(code, offset).decode().len().max(1);
        }
        reached >>= 1;
        offset += 1;
    }
    // Two decodings can run side by side through a stretch of zeroes, where either will do.
    if reached == 1 { offset } else { from }
}

enum Number {
    Constant(u64),
    FirstArgument,
}

/// What `rax` holds after `lead`. A wrong guess of a hooked call does no harm, as the stub looks
/// at the real number.
fn number(lead: &[Instruction]) -> Option<Number> {
    let mut factory = InstructionInfoFactory::new();
    let mut holder = Register::RAX;
    for instruction in lead.iter().rev() {
        let falls_through =
            matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
        if !falls_through {
            // A number that is kept in another register may have been loaded blocks earlier.
            if holder == Register::RAX {
                return None;
            }
            continue;
        }
        let writes = factory.info(instruction).used_registers().iter().any(|used| {
            used.register().full_register() == holder
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
        });
        // A `pop` belongs to the exit of another path.
        if !writes || instruction.mnemonic() == Mnemonic::Pop && holder != Register::RAX {
            continue;
        }
        if instruction.mnemonic() != Mnemonic::Mov || instruction.op0_register().size() < 4 {
            return None;
        }
        match (instruction.op1_kind(), instruction.op1_register()) {
            (OpKind::Register, Register::RDI) if holder == Register::RAX => {
                return Some(Number::FirstArgument);
            }
            (OpKind::Register, source) => holder = source.full_register(),
            _ => return instruction.try_immediate(1).ok().map(Number::Constant),
        }
    }
    None
}

/// A static glibc starts up by asking for the break, adding a size, and setting it. That leaves
/// no room for a jump, and needs none, as it drops no page.
fn adds_to_break(lead: &[Instruction]) -> bool {
    let [.., query, _, sum, _] = lead else { return false };
    query.code() == Code::Syscall
        && sum.code() == Code::Lea_r64_m
        && (sum.op0_register(), sum.memory_base()) == (Register::RDI, Register::RAX)
        && sum.memory_displacement64() == 0
}

/// The last instruction with room for a jump from which every path leads straight to the call,
/// and past which no other path joins.
fn patch_point(lead: &[Instruction], rest: &[Instruction], call: usize) -> Option<usize> {
    let is_movable = |instruction: &&Instruction| {
        instruction.flow_control() == FlowControl::Next
            && !instruction.is_ip_rel_memory_operand()
            && instruction.code() != Code::Endbr64
            && call - instruction.ip() as usize <= LONGEST_RUN
    };
    let at = lead.iter().rev().take_while(is_movable).find(|long| long.len() >= JUMP_LEN)?.ip();
    let joins = |branch: &Instruction| (at + 1..=call as u64).contains(&branch.near_branch_target());
    (!lead.iter().chain(rest).any(joins)).then_some(at as usize)
}
