//! As much of an instruction's meaning as the search needs. The decoder does not allocate.

use crate::arch::findings::Code;
use std::ops::Range;
use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::behavior::AccessVisitor;
use yaxpeax_x86::long_mode::{self, InstDecoder, Opcode, Operand, RegSpec, register_class};

pub(super) const LONGEST_INSTRUCTION: usize = 15;

/// Where control goes after an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    /// To the next instruction or to the target.
    Either,
    /// Elsewhere, or through other code and back.
    Away,
}

pub(crate) struct Instruction {
    pub(crate) offset: usize,
    pub(crate) len: usize,
    decoded: long_mode::Instruction,
}

impl Instruction {
    /// What cannot be decoded is an invalid instruction of one byte.
    pub(crate) fn at(code: &[u8], offset: usize) -> Self {
        let code = code.get(offset..).unwrap_or_default();
        let (decoded, len) = decode(code)
            .or_else(|| decode_opmask(code))
            .unwrap_or((long_mode::Instruction::invalid(), 1));
        Self { offset, len, decoded }
    }

    pub(crate) fn opcode(&self) -> Opcode {
        self.decoded.opcode()
    }

    /// The destination comes first.
    pub(crate) fn operand(&self, index: u8) -> Operand {
        if index < self.decoded.operand_count() {
            self.decoded.operand(index)
        } else {
            Operand::Nothing
        }
    }

    pub(crate) fn constant(&self, index: u8) -> Option<i64> {
        Some(match self.operand(index) {
            Operand::ImmediateI8 { imm } => imm.into(),
            Operand::ImmediateU8 { imm } => imm.into(),
            Operand::ImmediateI16 { imm } => imm.into(),
            Operand::ImmediateI32 { imm } => imm.into(),
            Operand::ImmediateU32 { imm } => imm.into(),
            Operand::ImmediateI64 { imm } => imm,
            Operand::ImmediateU64 { imm } => imm as i64,
            _ => return None,
        })
    }

    pub(crate) fn flow(&self) -> Flow {
        use Opcode::*;
        match self.opcode() {
            opcode if opcode.is_jcc() => Flow::Either,
            JRCXZ | JECXZ | LOOP | LOOPZ | LOOPNZ | XBEGIN => Flow::Either,
            JMP | JMPF | JMPE | CALL | CALLF | RETURN | RETF | IRET | IRETD | IRETQ | UIRET => {
                Flow::Away
            }
            SYSCALL | SYSENTER | SYSRET | SYSEXIT | INT | INTO | XABORT => Flow::Away,
            HLT | UD0 | UD1 | UD2 | Invalid => Flow::Away,
            _ => Flow::Next,
        }
    }

    /// The offset that a direct branch or call leads to. It wraps if that is before the code.
    pub(crate) fn target(&self) -> Option<usize> {
        let is_direct =
            self.flow() == Flow::Either || matches!(self.opcode(), Opcode::JMP | Opcode::CALL);
        let distance = self.constant(0).filter(|_| is_direct)?;
        Some((self.offset + self.len).wrapping_add_signed(distance as isize))
    }

    /// The offset that a direct branch leads to. A call is no branch, because it comes back.
    pub(super) fn branch_target(&self) -> Option<usize> {
        self.target().filter(|_| self.opcode() != Opcode::CALL)
    }

    /// The offset that it loads as an address, if that is relative to its own. It may wrap.
    pub(super) fn address_taken(&self) -> Option<usize> {
        match (self.opcode(), self.operand(1)) {
            (Opcode::LEA, Operand::Disp { base, disp }) if base == RegSpec::rip() => {
                Some((self.offset + self.len).wrapping_add_signed(disp as isize))
            }
            _ => None,
        }
    }

    /// The numbers in it that may be addresses, in code that starts at `start`. That of an array
    /// with nothing but an index is left out.
    pub(super) fn addresses(&self, start: usize) -> impl Iterator<Item = usize> {
        let next = start.wrapping_add(self.offset + self.len);
        let places = (0..2).filter_map(move |index| match self.operand(index) {
            Operand::Disp { base, disp } if base == RegSpec::rip() => {
                Some(next.wrapping_add_signed(disp as isize))
            }
            Operand::Disp { disp, .. } | Operand::MemBaseIndexScaleDisp { disp, .. } => {
                usize::try_from(disp).ok()
            }
            _ => None,
        });
        places.chain(self.constant(1).map(|number| number as usize))
    }

    /// Whether it jumps to an address from a register or from memory.
    pub(super) fn is_indirect_jump(&self) -> bool {
        self.opcode() == Opcode::JMP && self.target().is_none()
    }

    /// Whether the next instruction is never run straight after this one.
    pub(super) fn ends_block(&self) -> bool {
        use Opcode::*;
        self.flow() == Flow::Away && !matches!(self.opcode(), CALL | SYSCALL | XABORT)
    }

    /// Whether assemblers fill the gaps between blocks with it.
    pub(super) fn is_padding(&self) -> bool {
        let swaps_itself = self.opcode() == Opcode::XCHG && self.operand(0) == self.operand(1);
        swaps_itself || matches!(self.opcode(), Opcode::NOP | Opcode::INT)
    }

    /// Whether no ordinary program has it. About a third of what data decodes to is such.
    pub(super) fn is_nonsense(&self) -> bool {
        use Opcode::*;
        let is_odd = |index| match self.operand(index) {
            Operand::Register { reg } => reg.class() == register_class::S,
            // The large code model names its variables so.
            Operand::AbsoluteU64 { addr } => addr >> 47 != 0,
            _ => false,
        };
        match self.opcode() {
            Invalid | IN | OUT | INS | OUTS | CLI | STI | CMC | STD | XLAT | ENTER | LODS => true,
            RETF | CALLF | JMPF | IRET | IRETD | IRETQ | LOOPZ | LOOPNZ | SLDT | STR => true,
            INT => self.constant(0) != Some(3),
            RETURN => self.constant(0).is_some(),
            // Zeroes and other small numbers decode to arithmetic on the byte that `rax` points to.
            ADD | OR | ADC | SBB => {
                let is_at_rax = |it| it == Operand::MemDeref { base: RegSpec::rax() };
                let operands = [self.operand(0), self.operand(1)];
                self.len == 2
                    && operands.contains(&Operand::Register { reg: RegSpec::al() })
                    && operands.into_iter().any(is_at_rax)
            }
            _ => is_odd(0) || is_odd(1),
        }
    }

    /// Whether it may write to any part of a 64-bit `register`, named or not.
    pub(super) fn may_change(&self, register: RegSpec) -> bool {
        struct Watch(RegSpec, bool);
        impl AccessVisitor for Watch {
            fn register_write(&mut self, written: RegSpec) {
                self.1 |= whole(written) == Some(self.0);
            }
            fn register_read(&mut self, _: RegSpec) {}
            fn memory_read(&mut self, _: Option<u64>, _: u32) {}
            fn memory_write(&mut self, _: Option<u64>, _: u32) {}
        }
        let mut watch = Watch(register, false);
        // What the decoder cannot describe, such as `rep movs`, writes no numbered register unnamed.
        match self.decoded.behavior().visit_accesses(&mut watch) {
            Ok(()) => watch.1,
            Err(_) => register.num() < 8 || self.writes(register),
        }
    }

    /// Whether an indirect jump takes a 64-bit `register` for an address.
    pub(super) fn jumps_through(&self, register: RegSpec) -> bool {
        matches!(self.operand(0),
            Operand::Register { reg: base }
            | Operand::MemDeref { base }
            | Operand::Disp { base, .. }
            | Operand::MemBaseIndexScale { base, .. }
            | Operand::MemBaseIndexScaleDisp { base, .. } if base == register)
    }

    /// Whether it does the same at any other address.
    pub(crate) fn is_movable(&self) -> bool {
        self.flow() == Flow::Next && self.opcode() != Opcode::ENDBR64 && !self.is_relative()
    }

    /// Whether an operand's address is relative to the instruction's own.
    pub(super) fn is_relative(&self) -> bool {
        (0..4).any(|index| match self.operand(index) {
            Operand::MemDeref { base }
            | Operand::Disp { base, .. }
            | Operand::MemDerefMasked { base, .. }
            | Operand::DispMasked { base, .. } => base == RegSpec::rip() || base == RegSpec::eip(),
            _ => false,
        })
    }

    /// Whether it names any part of a 64-bit `register` as an operand that it writes to.
    pub(crate) fn writes(&self, register: RegSpec) -> bool {
        (0..4).any(|index| {
            matches!(self.operand(index), Operand::Register { reg } if whole(reg) == Some(register))
                && self.decoded.behavior().operand_access(index).is_some_and(|it| it.is_write())
        })
    }
}

/// The instructions that start in `start..end`.
pub(super) fn decode_all(
    code: &[u8],
    start: usize,
    end: usize,
) -> impl Iterator<Item = Instruction> {
    let at = move |offset| (offset < end.min(code.len())).then(|| Instruction::at(code, offset));
    std::iter::successors(at(start), move |last| at(last.offset + last.len))
}

/// As [`decode_all`], in code that has yet to be read.
pub(super) fn decode_part(
    code: &dyn Code,
    part: Range<usize>,
) -> impl Iterator<Item = Instruction> {
    decode_all(code.bytes(part.start..part.end + LONGEST_INSTRUCTION), 0, part.len())
        .map(move |it| Instruction { offset: part.start + it.offset, ..it })
}

/// The start of an instruction, soon after `from`. One of any 15 offsets in a row is such a
/// start, so where the decodings from all of them meet is one too.
pub(super) fn boundary(code: &[u8], from: usize, limit: usize) -> usize {
    if from == 0 {
        return 0;
    }
    // Bit n is set if a decoding has reached `offset + n`.
    let (mut offset, mut reached) = (from, (1_u32 << LONGEST_INSTRUCTION) - 1);
    while reached != 1 && offset < limit {
        if reached & 1 != 0 {
            reached |= 1 << Instruction::at(code, offset).len;
        }
        reached >>= 1;
        offset += 1;
    }
    // Two decodings can run side by side through a stretch of zeroes, where either will do.
    if reached == 1 { offset } else { from }
}

fn decode(code: &[u8]) -> Option<(long_mode::Instruction, usize)> {
    let decoded = InstDecoder::default().decode_slice(code).ok()?;
    Some((decoded, decoded.len().to_const() as usize))
}

/// The decoder lacks AVX-512's instructions on mask registers, which libc's string functions use.
/// Only their length and their memory operand matter, so a `test` with that operand stands in.
fn decode_opmask(code: &[u8]) -> Option<(long_mode::Instruction, usize)> {
    const TEST: u8 = 0x85;
    let (map, opcode, operands) = match *code {
        [0xc5, _, opcode, ref operands @ ..] => (1, opcode, operands),
        [0xc4, map, _, opcode, ref operands @ ..] => (map & 0x1f, opcode, operands),
        _ => return None,
    };
    let immediate = match (map, opcode) {
        (1, 0x41 | 0x42 | 0x44..=0x47 | 0x4a | 0x4b | 0x90..=0x93 | 0x98 | 0x99) => 0,
        (3, 0x30..=0x33) => 1,
        _ => return None,
    };
    let mut stand_in = [TEST; 7];
    stand_in[1..].iter_mut().zip(operands).for_each(|(to, from)| *to = *from);
    let (decoded, len) = decode(&stand_in)?;
    let len = code.len() - operands.len() + len - 1 + immediate;
    (len <= code.len()).then_some((decoded, len))
}

/// The 64-bit register that a general one is part of.
pub(crate) fn whole(part: RegSpec) -> Option<RegSpec> {
    use register_class::{B, D, Q, RB, W};
    match part.class() {
        // `ah` to `bh` follow `al` to `bl`.
        B => Some(RegSpec::q(part.num() % 4)),
        RB | W | D | Q => Some(RegSpec::q(part.num() % 16)),
        _ => None,
    }
}
